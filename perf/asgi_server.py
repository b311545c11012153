"""Streamed completions as an ASGI application, for trying the load generator on uvicorn."""

import asyncio
import json


async def app(scope, receive, send):
    body = b""
    while True:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            break
    tokens = json.loads(body)["max_tokens"]

    async def event(data, more=True):
        await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    loop = asyncio.get_running_loop()
    start = loop.time()
    for number in range(1, tokens + 1):
        await asyncio.sleep(start + 0.05 * number - loop.time())
        await event('{"choices": [{"text": " a", "finish_reason": null}]}')
    await event(json.dumps({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": tokens}}))
    await event("[DONE]", more=False)
