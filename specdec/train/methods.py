"""The kinds of head that can be trained."""

from specdec.train.block.student import DFlash, DSpark
from specdec.train.eagle.student import Eagle3
from specdec.train.student import Student

METHODS: dict[str, type[Student]] = {"eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}
