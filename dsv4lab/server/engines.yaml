# The kinds of engine, by `engine.kind`. A key is also the package that the engine's interpreter
# must have. docs/extending.md says how to add a kind.
#
#   label            its name in a report
#   entries          by `engine.entry`, the words between `python -m` and the model's folder.
#                    A kind with no entries is never launched
#   is_vllm          the patches, the KV plan and VLLM_API_KEY apply to it
#   named_by_folder  it has no --served-model-name

vllm:
  label: vLLM
  entries:
    api_server: [vllm.entrypoints.openai.api_server, --model]
    serve: [vllm.entrypoints.cli.main, serve]
  is_vllm: true

transformers:
  label: transformers
  entries:
    api_server: [transformers.cli.transformers, serve]
    serve: [transformers.cli.transformers, serve]
  named_by_folder: true

external:
  label: an external server
