# The operators that patches/observer/ checks, in the order of a layer. zh.yaml has their Chinese.
embedding: {about: the embedding}
mhc_pre: {about: mHC's gates and mixing before a block}
norm: {about: the RMS norm before a block}
rope_table: {about: RoPE's table of angles}
query_projection: {about: the queries' projections (wq_a and wq_b)}
kv_projection: {about: the keys' projection (wkv)}
qnorm_rope: {about: the queries' norm and RoPE}
window_cache_writer: {about: the keys' RoPE and the writer of the sliding window's cache}
compressor_projection: {about: a compressor's projections}
compressor_state: {about: the writer of a compressor's state}
compressor: {about: the compressor and the writer of its cache}
indexer_compressor: {about: the indexer's compressor and the writer of its keys}
indexer_queries: {about: the indexer's queries and head weights}
indexer_scores: {about: the indexer's scores and its reader of keys}
indexer_topk: {about: the indexer's top-k}
indexer: {about: the indexer's scores or its top-k}
cache_contents: {about: a cache entry between its writing and its reading}
cache_reader: {about: attention's reader of the caches}
attention: {about: the sparse attention}
output_projection: {about: attention's output projections (wo_a and wo_b)}
routing: {about: the routing to experts}
shared_expert: {about: the shared expert}
experts: {about: the routed experts}
mhc_post: {about: mHC's mixing after a block}
mhc_head: {about: the last mHC and the final norm}
logits: {about: the product that gives the logits}
