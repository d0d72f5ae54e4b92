"""`specdec serve`."""

import gc
import ipaddress
import os
import signal
from contextlib import closing
from importlib.util import find_spec
from typing import Annotated

import typer

from specdec.cli import terminal
from specdec.cli.options import Options, with_engine_flags
from specdec.errors import SpecdecError
from specdec.server.options import ServerOptions

KEY_VARIABLE = "SPECDEC_API_KEY"
_NEEDED = ("fastapi", "uvicorn", "prometheus_client")


@with_engine_flags
def serve(
    engine: Options,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help=f"The key that clients must send. Also read from {KEY_VARIABLE}.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in the API, if not that of --model.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(metavar="N", help="Most samples that wait, beyond --max-num-seqs.")
    ] = ServerOptions.max_queue,
    max_body_bytes: Annotated[
        int, typer.Option(metavar="N", help="The largest request body.")
    ] = ServerOptions.max_body_bytes,
    drain_seconds: Annotated[
        int, typer.Option(metavar="N", help="How long requests may run on after SIGTERM.")
    ] = ServerOptions.drain_seconds,
) -> None:
    """Serve OpenAI's completions and chat API over HTTP."""
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise SpecdecError(f"The server needs {', '.join(missing)}. Run: pip install 'specdec-hal[server]'")
    from specdec.config import EngineConfig

    model = EngineConfig.parse("config", engine).model
    options = ServerOptions(
        model_name=model if served_model_name is None else served_model_name,
        api_key=os.environ.get(KEY_VARIABLE) if api_key is None else api_key,  # an empty one is an error, not "no key"
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
    )
    _run(engine if engine.get("warm_up") is not None else engine | {"warm_up": True}, options, host, port)


def _run(engine: Options, options: ServerOptions, host: str, port: int) -> None:
    from specdec.frontend.frontend import Frontend
    from specdec.parallel.launcher import follows
    from specdec.server.runner import Server, listen

    if follows(engine.get("tensor_parallel_size") or 1):
        Frontend(engine)  # It never returns, and the port is rank 0's.
    # The port comes first, so that a busy one is known before a long load.
    with listen(host, port) as listener, closing(Frontend(engine)) as frontend:
        if options.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            terminal.note(f"Warning: there is no --api-key, so anyone who can reach {host} can use the model.")
        server = Server(frontend, options)
        # uvicorn raises the signal again once it has drained. With this handler the exit status is then 0.
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
        gc.freeze()  # or each full collection would stall every stream while it walks torch's objects
        server.run([listener])
    if server.service.failure:
        raise typer.Exit(1)
