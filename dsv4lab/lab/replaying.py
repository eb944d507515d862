"""Judges the reply to a request from a `--replay` file."""

from dsv4lab.client import form, replay
from dsv4lab.client.reply import Reply, content_of
from dsv4lab.lab.asking import EVERY_SCRIPT


def judged(request: replay.Request, reply: Reply, strength: form.Model) -> tuple[Reply, str]:
    """The reply with any flaw marked, and its outcome: pass, wrong or cut_off."""
    texts = [content_of(message)[0] for message in request.body.get("messages", ())]
    prompt = "\n".join(texts) or str(request.body.get("prompt"))
    model = strength if request.style == "chat" else "weak"
    reply = reply.inspected(prompt + EVERY_SCRIPT, model, copies=True)
    said = reply.text + "".join(map(str, reply.tool_calls))
    expected = request.expected or ""
    ran_out_of_tokens = reply.finish_reason == "length"
    if ran_out_of_tokens and reply.reasoning and not said.strip():
        return reply, "cut_off"
    if reply.flaw:
        return reply, "wrong"
    if replay.holds_expected(said, expected):
        return reply, "pass"
    had_begun = replay.ends_in_the_start_of(said, expected)
    return reply, "cut_off" if ran_out_of_tokens and had_begun else "wrong"
