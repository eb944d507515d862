"""How much KV cache vLLM will ask for, worked out from config.json and the flags."""
