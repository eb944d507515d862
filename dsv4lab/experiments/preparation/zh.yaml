# This folder's sentences in Chinese, each under its English.
"Download": "下载"
"Runtime tree": "运行目录"
"The patches are for vLLM, and this engine is not.": "补丁仅适用于 vLLM，而此引擎不是。"
"A patch is a small change to a copy of vLLM. The installed package is never edited.": "补丁是对 vLLM 副本的一处小改动。已安装的包不会被改动。"
