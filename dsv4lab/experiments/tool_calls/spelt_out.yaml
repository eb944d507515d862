# What tool_calls.tools_in_prompt puts before a case. The examples are for a suite that has none.
system: |-
  You can call these tools:
  {tools}
  To call one, answer only with <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>.
examples:
  - {ask: "How high is the tide in Dover?", name: get_tide, arguments: {harbour: Dover}}
