"""What is known of the packages in a container image, without pulling it."""

import re

# The MI300X study's image, by its digest.
BY_DIGEST = {
    "sha256:e68d18b2ba50298661bfc49baf01158fbf036645c2362cccf3e8a7a79fe6c69a": {
        "vllm": "0.26.1rc1.dev229+g124154a88.rocm723",
        "aiter": "0.1.19",
    },
}


def packages(image: str) -> dict[str, str]:
    """The versions that an image's digest or tag tells. `vllm/vllm-openai:v0.20.1` tells vLLM's."""
    digest = image.rpartition("@")[2]
    if digest in BY_DIGEST:
        return BY_DIGEST[digest]
    tag = re.search(r":v(\d+\.\d+\.\d+)(@|$)", image)
    return {"vllm": tag[1]} if tag else {}
