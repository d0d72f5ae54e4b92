"""The server's own options."""

from dataclasses import dataclass, field

from specdec.common import checks
from specdec.errors import SpecdecError


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 1024  # samples, beyond the `max_num_seqs` that can run
    max_body_bytes: int = 8 * 2**20
    drain_seconds: int = 30

    def __post_init__(self) -> None:
        checks.text("--served-model-name", self.model_name)
        checks.integer("--max-queue", self.max_queue, 0, 2**20)
        checks.integer("--max-body-bytes", self.max_body_bytes, 1, 2**30)
        checks.integer("--drain-seconds", self.drain_seconds, 0, 2**20)
        if self.api_key is not None and not (self.api_key and all("!" <= each <= "~" for each in self.api_key)):
            raise SpecdecError("The API key must be one or more printable ASCII characters, with no spaces.")
