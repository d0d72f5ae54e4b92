"""`pytest --hal-backend NAME` adds the kit's cases. Pytest loads this in every run, so imports wait until asked."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import hal
    from hal.conformance import Case


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("specdec-hal")
    group.addoption("--hal-backend", metavar="NAME", help="Add the conformance kit's cases for this backend.")
    group.addoption("--hal-backend-options", metavar="JSON", default="{}", help="That backend's options.")


def pytest_configure(config: pytest.Config) -> None:
    name, text = config.getoption("hal_backend"), config.getoption("hal_backend_options")
    if name is None:
        return
    import hal
    from specdec.common import checks
    from specdec.conformance.tasks import Target
    from specdec.errors import SpecdecError

    try:
        target = Target(name, checks.json_object("--hal-backend-options", text)).resolved()
    except (hal.HalError, SpecdecError) as error:
        raise pytest.UsageError(str(error)) from error
    config.pluginmanager.register(_Kit(target.name, target.create))


class _Kit:
    def __init__(self, name: str, create: Callable[[], hal.Backend]) -> None:
        self._name, self._create = name, create

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            name = f"hal-{self._name}"
            report.result.append(_Cases.from_parent(collector, name=name, nodeid=name, create=self._create))
        return report


class _Cases(pytest.Collector):
    def __init__(self, *, create: Callable[[], hal.Backend], **node: Any) -> None:
        super().__init__(**node)
        self._create = create

    def collect(self) -> Iterator[pytest.Item]:
        from specdec.conformance.suite import CASES

        for case in CASES:
            yield _Item.from_parent(self, name=case.name, case=case, create=self._create)


class _Item(pytest.Item):
    def __init__(self, *, case: Case, create: Callable[[], hal.Backend], **node: Any) -> None:
        super().__init__(**node)
        self._case, self._create = case, create

    def runtest(self) -> None:
        from hal.conformance import Status

        result = self._case.run(self._create)
        if result.status is Status.UNSUPPORTED:
            pytest.skip(f"unsupported (declared): {result.detail}")
        if result.status is not Status.PASSED:
            pytest.fail(f"{result.detail}\n\n{result.trace}", pytrace=False)

    def reportinfo(self) -> tuple[str, int, str]:
        return self.nodeid.partition("::")[0], 0, self.name
