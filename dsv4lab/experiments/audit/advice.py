"""What a finding tells the user to try, where more than one check gives the same advice."""

from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments.audit.judging import is_parser_leak
from dsv4lab.experiments.audit.records import AuditRecord

CHECK_THE_STACK = say(
    "Try VLLM_ROCM_USE_AITER=0, and run `dsv4lab canary` and `dsv4lab patch status` on this stack."
)
CHECK_THE_INDEXER = say(
    "Try a higher index_topk, then VLLM_ROCM_USE_AITER=0, and look for indexer patches in "
    "`dsv4lab patch status`. A small model may also have reached its own limit."
)
WITHOUT_PARSERS = say(
    "Try without --tool-call-parser and --reasoning-parser, and without any proxy."
)


def fewer_streams(streams: int) -> Sentence:
    return say(
        "Try --enforce-eager, then no --speculative-config, then --max-num-seqs {right}.",
        right=streams,
    )


def unless_leak(record: AuditRecord, usual: Sentence) -> Sentence:
    """The `usual` advice, unless the reply shows that a parser is at fault, and no kernel."""
    if not is_parser_leak(record):
        return usual
    return say(
        "That is a parser's leak. Try without --tool-call-parser, --reasoning-parser or any proxy, "
        "and check --tokenizer-mode and the model's end token."
    )


def too_many_to_pass(missed: int, asked: int) -> Sentence:
    """Why a check is not judged when its misses are too many to pass, and too few to fail."""
    return say(
        "Of {asked} needles, {count} were missed. That is more than a sound model misses, and may "
        "still be chance. Run `dsv4lab canary` on this stack, or ask more with `dsv4lab needle`.",
        count=missed,
        asked=asked,
    )
