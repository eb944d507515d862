"""A question of the user's own: which keywords of `lab.ask` are sent, and how its reply is read."""

import json
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.client import form
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import MAX_STORED_CHARS, Reply, flaw_in_arguments, masked_for_a_cut
from dsv4lab.errors import BadInput
from dsv4lab.frames import to_json
from dsv4lab.runs.records import Ask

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
# A question of one's own may ask for any language, so no script in its reply is stray.
EVERY_SCRIPT = " 字あ가яאक"
STRUCK_THROUGH = re.compile(r"<s>([^<]+)</s>")  # HTML, and not a tokenizer's marks
HOW_OFTEN = re.compile(r"\b(times|repeat|copies|[89]|\d\d+)\b|[遍次]|重复")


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


@dataclass(frozen=True)
class Question:
    """One call of `lab.ask`."""

    prompt: str | list[Json]
    body: Json
    style: str
    thinking: bool | None

    @property
    def is_sampled(self) -> bool:
        """Whether the same request is meant to get another answer each time."""
        return bool(self.body.get("temperature")) and self.body.get("seed") is None

    def columns(self, sample: int = 0) -> Json:
        """What its record says of it. These are hashed into the record's id."""
        is_text = isinstance(self.prompt, str)
        text = str(self.prompt) if is_text else json.dumps(self.prompt, ensure_ascii=False)
        request = files.digest(self.prompt, self.body, self.style, self.thinking)
        if sample:
            request = files.digest(request, sample)
        end = masked_for_a_cut(text[-2 * MAX_STORED_CHARS :])[-MAX_STORED_CHARS:]
        return {"prompt": end, "max_tokens": self.body["max_tokens"], "request": request}

    def send(self, endpoint: Endpoint, strength: form.Model) -> Json:
        """Ask it, and return the keys of its record."""
        if self.thinking is not None:
            endpoint = replace(endpoint, thinking=self.thinking)
        reply = endpoint.ask(self.prompt, self.body["max_tokens"], self.style, extra_body=self.body)
        if "truncate_prompt_tokens" not in self.body:
            reply = reply.unless_truncated(len(self._text().split()))  # a word is a token or more
        only_thought = reply.reasoning and not (reply.text.strip() or reply.tool_calls)
        outcome = "cut_off" if only_thought and reply.finish_reason == "length" else "done"
        record = self._inspected(reply, strength).record(outcome)
        record |= {"answer": reply.text, "reasoning": reply.reasoning}
        if self.body.get("tools"):
            record["tool_calls"] = reply.tool_calls
        if self.body.get("logprobs"):
            said = [reply.text, reply.reasoning]
            has_a_secret = privacy.mask(said) != said  # which its tokens would spell out
            record["logprobs"] = None if has_a_secret else reply.logprobs
        return record

    def was_inspected(self, record: Ask, strength: form.Model) -> bool:
        """False for a garbled reply that an earlier release stored without its flaw."""
        if record["error"] or "flaw" in record:
            return True
        reply = Reply(
            text=record["answer"],
            reasoning=record["reasoning"],
            tool_calls=record.get("tool_calls", []),
            finish_reason=record["finish_reason"],
            completion_tokens=record["completion_tokens"],
        )
        return not self._inspected(reply, strength).flaw

    def _inspected(self, reply: Reply, strength: form.Model) -> Reply:
        model = strength if self.style == "chat" else "weak"
        given = self._text() + EVERY_SCRIPT
        judged = replace(reply, text=STRUCK_THROUGH.sub(r"\1", reply.text))
        flaw = judged.inspected(given, model, copies=True).flaw
        if not flaw or self._asked_for(flaw, judged):
            flaw = flaw_in_arguments(reply.tool_calls, given, cut=reply.finish_reason == "length")
        return replace(reply, flaw=flaw)

    def _asked_for(self, flaw: form.Flaw, reply: Reply) -> bool:
        """Whether the question explains this flaw: a stop at once, or repeats that then ended."""
        if flaw.kind == form.EMPTY:
            return bool(self.body.get("stop"))
        if flaw.kind != form.LOOP or reply.finish_reason != "stop":
            return False
        question = self._text().lower()
        words = set(re.findall(r"[a-z]+|[\u3400-\u9fff]", reply.text[flaw.at :][:40].lower())[1:-1])
        has_a_leak = any(leak.search(reply.text) for leak in form.LEAKS.values())
        is_quoted = all(word in question for word in words)
        return bool(HOW_OFTEN.search(question)) and is_quoted and not has_a_leak

    def _text(self) -> str:
        """All that the model reads."""
        if isinstance(self.prompt, str):
            return self.prompt
        parts = (each.get("content") if isinstance(each, dict) else each for each in self.prompt)
        return "\n".join(str(part or "") for part in parts)
