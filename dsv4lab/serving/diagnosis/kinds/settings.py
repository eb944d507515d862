"""Failures of flags, files and connections."""

from dsv4lab.serving.diagnosis.kinds.kind import Kind

SETTINGS = (
    Kind(
        "unsupported_model",
        "This build does not know the model or its format. Upgrade vLLM, not only transformers, "
        "and "
        "use the safetensors weights.",
        """are not supported for now
        does not recognize this architecture
        Unknown gguf model_type
        GGUF model with architecture...is not supported
        has no vLLM implementation
        is not supported anymore. Please use an older version
        is not supported in-tree anymore
        is not a registered model in the Transformers library
        The Transformers implementation of...is not compatible
        Unknown quantization method""",
    ),
    Kind(
        "max_model_len",
        "Lower max-model-len to the model's own limit. "
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN only hides this.",
        "is greater than the derived max_model_len",
        """User-specified max_model_len ({max_model_len})
        derived max_model_len (...={derived_max_model_len}""",
    ),
    Kind(
        "bad_argument",
        "Remove or rename the flag or value. If the value is deepseek_v4, this vLLM is too old.",
        """error: unrecognized arguments
        error: argument -
        error: ambiguous option
        error: the following arguments are required
        invalid tool call parser
        invalid reasoning parser
        Reasoning parser '...not found
        Tool parser '...not found
        No tokenizer registered for
        Error: --enable-...requires
        No renderer registered for
        Unknown tokenizer mode""",
    ),
    Kind(
        "speculative_config",
        "Use the method dspark on a DSpark checkpoint, "
        "with at least dspark_block_size draft tokens. "
        "Keep draft slots x max-num-seqs below max-num-batched-tokens.",
        """which does not allow any tokens to be scheduled
        does not have enough slots to
        DSpark requires num_speculative_tokens
        error for SpeculativeConfig
        errors for SpeculativeConfig
        Unsupported speculative method
        KeyError: '...mtp_block
        KeyError: 'mtp.
        MTP speculative decoding layer...missing from checkpoint
        must be divisible by n_predict""",
        """max_num_scheduled_tokens is set to {max_num_scheduled_tokens}
        dspark_block_size ({dspark_block_size}); got {num_speculative_tokens}""",
    ),
    Kind(
        "kv_cache_dtype",
        "Pass kv-cache-dtype fp8, which DeepSeek-V4's cache layout needs.",
        """only supports fp8 kv-cache
        Invalid kv_cache_dtype
        Unsupported kv cache dtype
        Unsupported data type of kv cache""",
    ),
    Kind(
        "port_in_use",
        "Stop the old server (`dsv4lab server status` shows ours), or choose another engine.port.",
        """Address already in use
        EADDRINUSE""",
        """port: {port}
        bind on address ('...', {port})
        tcp://...:{port}')""",
    ),
    Kind(
        "weights_corrupt",
        "A shard is cut short or is a Git LFS pointer. `dsv4lab verify MODEL_DIR` names it, and "
        "notebook 02 fetches it again.",
        """Error while deserializing header
        MetadataIncompleteBuffer
        HeaderTooLarge
        incomplete metadata, file not fully covered
        PytorchStreamReader failed
        invalid load key, '""",
    ),
    Kind(
        "weights_missing",
        "Point at the folder that holds config.json. "
        "`dsv4lab verify MODEL_DIR` lists missing shards.",
        """Error: Repo id must be in the form
        Invalid repository ID or local directory
        Cannot find any model weights
        weights were not initialized from checkpoint
        referenced in index but missing
        No supported config format found
        Could not detect config format
        Can't load the configuration of
        does not appear to have a file named
        No such file or directory:....safetensors
        No such file or directory:...config.json
        LocalEntryNotFoundError
        RepositoryNotFoundError""",
    ),
    Kind(
        "engine_timeout",
        "At start-up, raise VLLM_ENGINE_READY_TIMEOUT_S and load from a local disk. While serving, "
        "look for an earlier fault or a long compilation.",
        """Timed out waiting for engine
        Timed out waiting for new engine
        RPC call to...timed out
        Engine iteration timed out
        Did not receive response from front-end process
        No heartbeat received from""",
        "Waited {timeout_s}s",
        rank=3,
    ),
    Kind(
        "distributed_init",
        "The workers cannot connect. Check the number of GPUs, the addresses and /dev/shm, and run "
        "again with NCCL_DEBUG=INFO.",
        """DistNetworkError
        DistStoreError
        DistBackendError
        NCCL error
        RCCL error
        ncclSystemError
        ncclInvalidUsage
        ncclUnhandledCudaError
        Gloo connectFullMesh failed
        Unable to find address for:
        waiting for clients.
        is larger than the number of available GPUs""",
        """timed out after {timeout_ms}ms
        Timed out after {timeout_s}s
        {clients_joined}/{clients} clients joined""",
        rank=2,
    ),
)
