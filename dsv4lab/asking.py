"""What `lab.ask` sends: which of its keywords go to the server, and which are only columns."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches

from dsv4lab.client.reply import Reply
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.frames import to_json
from dsv4lab.records import Ask

# Fields of OpenAI's and vLLM's requests. They are sent, and kept as columns.
SENT = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "tool_choice"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format"),
    *("chat_template_kwargs", "chat_template", "reasoning_effort", "include_reasoning"),
    *("parallel_tool_calls", "logit_bias", "min_tokens", "stop_token_ids", "bad_words"),
    *("allowed_token_ids", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "skip_special_tokens", "include_stop_str_in_output", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message", "truncate_prompt_tokens", "cache_salt"),
)
REFUSED = {
    "max_new_tokens": "Give max_tokens.",
    "top_logprobs": "Give their number as logprobs.",
    "prompt_logprobs": "A record keeps only the reply's logprobs.",
    "enable_thinking": "Give thinking.",
    "stream": "lab.ask reads each reply whole.",
    "stream_options": "lab.ask reads each reply whole.",
    "timeout": 'Use lab.at({"requests.timeout_s": ...}).',
    "api_key": "Export the server's key as VLLM_API_KEY.",
    "extra_headers": "Export the server's key as VLLM_API_KEY.",
}
# These are good names for a column too, so they are one.
ALSO_FIELDS = {
    "n": "To sample several times, ask several times.",
    "model": 'To ask another model, use lab.at({"model.served_name": ...}).',
    "system": "A system prompt goes in messages.",
}


def check_columns(columns: Json, taken: Iterable[str]) -> None:
    """Refuse a keyword that cannot be a column, and warn of one that was perhaps to be sent."""
    for name in columns.keys() - {*SENT, "max_completion_tokens"}:
        if name in ("run", "profile", *Ask.__annotations__, *taken):
            raise BadInput(f"Every record has a column '{name}'. Choose another name.")
        if name in REFUSED:
            raise BadInput(f"lab.ask does not send {name}. {REFUSED[name]}")
        near = get_close_matches(name, (*SENT, "max_tokens", "logprobs"), 1, 0.8)
        hint = ALSO_FIELDS.get(name) or (f"Is it {near[0]}?" if near else None)
        if hint:
            warnings.warn(f"{name} is a column, and is not sent. {hint}", stacklevel=3)


def body(
    columns: Json, max_tokens: int, tools: list[Json] | None, logprobs: int | None, style: str
) -> Json:
    """The fields of the request, other than its prompt."""
    fields = {name: columns[name] for name in SENT if columns.get(name) is not None}
    if tools:
        fields["tools"] = tools
    if logprobs and style == "chat":
        fields["logprobs"] = True
        fields["top_logprobs"] = int(logprobs)
    elif logprobs:
        fields["logprobs"] = int(logprobs)
    fields["max_tokens"] = columns.get("max_completion_tokens") or max_tokens
    return dict(to_json(fields))


def is_sampled(fields: Json) -> bool:
    """Whether the same request is meant to get another answer each time."""
    return bool(fields.get("temperature")) and fields.get("seed") is None


def text_of(prompt: str | list[Json]) -> str:
    """All that the model reads, for judging the form of its reply."""
    if isinstance(prompt, str):
        return prompt
    parts = (message.get("content") if isinstance(message, dict) else message for message in prompt)
    return "\n".join(str(part or "") for part in parts)


def reply_of(record: Ask) -> Reply:
    """A stored answer as a reply, as far as its form goes."""
    return Reply(
        text=record["answer"],
        reasoning=record["reasoning"],
        tool_calls=record.get("tool_calls", []),
        finish_reason=record["finish_reason"],
        completion_tokens=record["completion_tokens"],
        failure="error" if record["error"] else None,
    )
