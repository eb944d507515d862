# The probes, by their token in server/weights/canary/canary.yaml.
# circuits.py, beside that file, says how each works.
#
#   about    what it reads, as the verdict names it. zh.yaml has its Chinese
#   part     the suspect in parts.yaml
#   repeats  how often the prompt has the token
<routed clamp>: {about: the routed experts' SwiGLU clamp, part: clamp, repeats: 8}
<shared clamp>: {about: the shared expert's SwiGLU clamp, part: clamp, repeats: 8}
<window sink>: {about: the attention sink of a window layer, part: sink, repeats: 8}
<compressed sink>: {about: the attention sink of a compressed layer, part: sink, repeats: 10}
<window rope>: {about: RoPE without YaRN on a window layer, part: rope, repeats: 16}
<compressed rope>: {about: RoPE with YaRN on a compressed layer, part: rope, repeats: 16}
<causal>: {about: causal attention, part: causality, repeats: 4}
<indexer>: {about: the scales and selection of the indexer's keys, part: indexer keys, repeats: 1}
