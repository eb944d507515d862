"""Questions put to a URL. Nothing here knows about processes or experiments.

    endpoint.py    one request and its whole reply; transport.py has its limits and retries
    reply.py       what came back; form.py finds the flaws in its text
    dialect.py     how a server differs from an ordinary vLLM
    prompts.py     prompts of an exact length; filler.py has the text around their needles
    stream.py      some streamed requests at once, with the time of each chunk
    traffic.py     a steady load of many requests; latency.py has its figures
    background.py  such a load, kept up while something else is asked
    replay.py      a file of requests to send again
    metrics.py     what the server's /metrics shows meanwhile
    logprobs.py    a model's likeliest tokens, and how far two such lists lie apart

Start with endpoint.py and reply.py. Every experiment uses those two.
"""
