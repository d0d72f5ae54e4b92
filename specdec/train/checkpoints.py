"""The state of training as one safetensors file, so that it is replaced as a whole."""

import json
from dataclasses import asdict

import torch

from specdec.train.arithmetic import Arithmetic
from specdec.train.distil import Distiller, Tally
from specdec.train.folder import CHECKPOINT, FORMAT_VERSION, Folder, check_version, damaged
from specdec.train.methods import METHODS
from specdec.train.shapes import Shape
from specdec.train.student import TargetTables
from specdec.train.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(folder: Folder, distiller: Distiller) -> None:
    student = distiller.student
    tensors = {f"fixed.{name}": tensor for name, tensor in student.fixed.items()}
    for name, parameter in student.parameters.items():
        state = distiller.optimizer.state.get(parameter, {})
        tensors[f"parameters.{name}"] = parameter
        tensors |= {f"{moment}.{name}": state.get(moment, torch.zeros_like(parameter)) for moment in _MOMENTS}
    header = {"format_version": FORMAT_VERSION, "shape": asdict(student.shape), "tally": asdict(distiller.tally)}
    folder.write_tensors(CHECKPOINT, tensors, {"specdec": json.dumps(header)})


def load_checkpoint(folder: Folder, tables: TargetTables, arithmetic: Arithmetic, world: World) -> Distiller | None:
    path = folder.path / CHECKPOINT
    if not path.exists():
        return None
    tensors, metadata = folder.read_tensors(CHECKPOINT)

    def group(prefix: str) -> dict[str, torch.Tensor]:
        names = [name.removeprefix(f"{prefix}.") for name in tensors if name.startswith(f"{prefix}.")]
        return {name: tensors[f"{prefix}.{name}"].to(tables.head.device, copy=True) for name in names}

    try:
        header = json.loads(metadata["specdec"])
        check_version(path, header["format_version"])
        shape = Shape(**header["shape"] | {"taps": tuple(header["shape"]["taps"])})
        student = METHODS[folder.run.method](shape, tables, group("parameters"), group("fixed"))
        distiller = Distiller(student, Tally(**header["tally"]), arithmetic, world)
        moments = {moment: group(moment) for moment in _MOMENTS}
        for name, parameter in distiller.student.parameters.items():
            state = {moment: moments[moment][name] for moment in _MOMENTS}
            distiller.optimizer.state[parameter] = state | {"step": torch.tensor(float(distiller.tally.steps))}
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, repr(error)) from error
    return distiller
