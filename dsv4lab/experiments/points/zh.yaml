# This folder's sentences in Chinese, each under its English.
"To use it: dsv4lab run {path}": "使用方法：dsv4lab run {path}"
"the server was lost on the way": "服务中途丢失"
"Run the audit on it.": "请对它运行审计。"
"the audit of {name}": "{name} 的审计"
"the point {name}": "点 {name}"
