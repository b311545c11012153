"""The server under test: where it is, and the bytes of a request to it."""

import secrets
import socket
import ssl
from urllib.parse import quote, urlsplit

import msgspec

from srtslurm.errors import UserError
from srtslurm.loadgen.spec import Load
from srtslurm.web import api_key

FAKE_PREFILL_HOST = b"2.2.2.2"  # SGLang takes this as a marker, and connects to nothing


class CompletionsEndpoint:
    def __init__(self, load: Load) -> None:
        try:
            url = urlsplit(load.url.strip())
            port = url.port
        except ValueError as error:
            raise UserError(f"the URL is not valid: {error}") from None
        if url.username or url.password or url.query:
            raise UserError("the URL may hold no user, password or query; put the key in OPENAI_API_KEY")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise UserError(f"{load.url} is not a URL such as http://localhost:8000")
        self.host = self.address = url.hostname
        self.port = port or (443 if url.scheme == "https" else 80)
        self.tls = ssl.create_default_context() if url.scheme == "https" else None
        # People give the server, its /v1, or the whole endpoint.
        base = url.path.rstrip("/").removesuffix(load.endpoint).removesuffix("/v1")
        if base.endswith("/completions"):
            raise UserError(f"the URL names another endpoint than {load.endpoint}; add or drop --chat")
        head = [f"POST {quote(base + load.endpoint, safe='/%:')} HTTP/1.1", f"Host: {url.netloc}"]
        head += ["Content-Type: application/json", "Accept: */*", "Accept-Encoding: identity", "User-Agent: srtslurm"]
        if not load.reuse_connections:
            head.append("Connection: close")
        if key := api_key():
            head.append(f"Authorization: Bearer {key}")
        self._head = "\r\n".join(head).encode()
        self._opening = (
            b'{"model":%b,"temperature":0.0,"ignore_eos":true,"stream":true,"stream_options":{"include_usage":true},'
            % msgspec.json.encode(load.model)
        )
        self._first_room = secrets.randbelow(1 << 62) if load.fake_prefill else None
        if load.chat:
            self._before_prompt = b'"messages":[{"role":"user","content":"'
            self._after_prompt = b'"}]}'
        else:
            self._before_prompt = b'"prompt":"'
            self._after_prompt = b'"}'

    def resolve(self) -> None:
        """Settle on an address that answers, so that no request's time includes a name look-up."""
        try:
            addresses = [str(info[4][0]) for info in socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)]
            self.address = addresses[0]
            if len(addresses) > 1:
                with socket.create_connection((self.host, self.port), timeout=10) as connection:
                    self.address = connection.getpeername()[0]
        except (OSError, UnicodeError):
            pass  # requests will fail for the same reason, and be counted

    def request(self, text: bytes, max_tokens: int, index: int = 0) -> bytes:
        fields = b'"max_tokens":%d,' % max_tokens
        if self._first_room is not None:  # under attention DP, the room decides the rank
            fields += b'"bootstrap_host":"%b","bootstrap_room":%d,' % (FAKE_PREFILL_HOST, self._first_room + index)
        start = self._opening + fields + self._before_prompt
        size = len(start) + len(text) + len(self._after_prompt)
        return b"".join((self._head, b"\r\nContent-Length: %d\r\n\r\n" % size, start, text, self._after_prompt))
