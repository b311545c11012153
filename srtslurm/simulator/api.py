"""The HTTP routes that workers and the router share."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from srtslurm.simulator.faults import Faults
from srtslurm.simulator.wire import Connection

if TYPE_CHECKING:
    from srtslurm.simulator.completion import Reply

CONTROLS = ("/flush_cache", "/reset_prefix_cache", "/start_profile", "/stop_profile")


class ApiServer(ABC):
    """The routes. A subclass says whether it is ready, and produces the tokens."""

    def __init__(self, model: str, faults: Faults) -> None:
        self.model = model
        self.faults = faults
        self.requests = 0
        self.context_length = 0  # 0 is unlimited

    def connect(self) -> Connection:
        return Connection(self.handle, None)

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def generate(self, reply: "Reply") -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    def count_request(self) -> None:
        self.requests += 1
        self.faults.reach(self.requests)

    def handle(self, connection: Connection, route: str, body: bytes) -> None:
        if route in ("POST /v1/completions", "POST /v1/chat/completions"):
            self._complete(connection, body, chat="chat" in route)
        elif route in ("GET /health", "GET /readiness"):
            if self.ready():
                connection.respond({"status": "ready"})
            else:
                connection.respond({"status": "loading"}, 503)
        elif route == "GET /v1/models":
            model = {"id": self.model, "object": "model", "owned_by": "simulator"}
            connection.respond({"object": "list", "data": [{**model, "max_model_len": self.context_length or None}]})
        elif route == "GET /metrics":
            connection.respond("".join(_metric(name, value) for name, value in self.metrics().items()))
        elif route.removeprefix("POST ") in CONTROLS:
            print(route, flush=True)
            connection.respond({"status": "ok"})
        else:
            connection.refuse(404, f"no route {route}")

    def _complete(self, connection: Connection, body: bytes, chat: bool) -> None:
        # Importing msgspec takes up to a third of start-up, and a worker behind our router never gets here.
        from srtslurm.simulator import completion

        try:
            reply = completion.Reply(connection, self.model, body, chat)
        except ValueError as error:
            connection.refuse(400, str(error))
            return
        tokens = reply.prompt_tokens + reply.max_tokens
        if not self.ready():
            reply.fail(503, "the model is not ready")
        elif 0 < self.context_length < tokens:
            reply.fail(400, f"{tokens} tokens exceed the maximum context length of {self.context_length}")
        else:
            self.count_request()
            if self.faults.unavailable:
                reply.fail(503, "no worker is available")
            else:
                self.generate(reply)


def _metric(name: str, value: float) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# TYPE sim_{name} {kind}\nsim_{name} {value}\n"
