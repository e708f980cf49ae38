"""Loads a DataLoader's batches ahead in its worker processes, with the bytes that it has without."""

import pickle
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from shoal.process.logs import log
from shoal.trainer.batches.seeds import generator_states, seed_all, set_generator_states
from shoal.trainer.failures import summary
from shoal.trainer.private_apis import notice_deaths_only_in_next


class Load(NamedTuple):
    seed: int
    keys: list[Any]
    collated: bool = True


class Workers:
    """torch's iterator asks for loads before they are known. It is then given None, which is quick."""

    def __init__(self, loader: DataLoader[Any], fetch: Callable[[Load], Any]) -> None:
        self._loader, self._loads = loader, _Loads(loader, fetch)
        self._iterator: Iterator[Any] | None = None
        self._expected: Iterator[Load] = iter(())
        self._urgent: Load | None = None
        self._in_flight: deque[Load | None] = deque()

    def expect(self, loads: Iterator[Load]) -> None:
        self._expected = loads

    def fetch(self, load: Load) -> Any:
        """It leaves the generators as the worker had them afterwards."""
        try:
            value, states = self._wait_for(load)
        except RuntimeError as error:
            log.warning("starts the DataLoader's workers again: %s", summary(error))
            self.close()
            value, states = self._wait_for(load)
        if states is None:
            raise value
        seed_all(load.seed)
        set_generator_states(states)
        return value

    def close(self) -> None:
        """The next load starts new workers."""
        self._iterator = None
        self._in_flight.clear()

    def _wait_for(self, load: Load) -> tuple[Any, bytes | None]:
        self._urgent = None if load in self._in_flight else load
        if self._iterator is None:
            self._iterator = self._start()
        while True:
            result: tuple[Any, bytes | None] = next(self._iterator)
            if self._in_flight.popleft() == load:
                return result

    def _start(self) -> Iterator[Any]:
        theirs = self._loader
        ours = DataLoader(
            self._loads,
            batch_size=None,
            sampler=iter(self._next_load, ()),
            collate_fn=_unchanged,
            worker_init_fn=self._loads.start_worker,
            generator=torch.Generator(),  # or it would draw from the global one
            num_workers=theirs.num_workers,
            prefetch_factor=theirs.prefetch_factor,
            pin_memory=theirs.pin_memory,
            timeout=theirs.timeout,
            multiprocessing_context=theirs.multiprocessing_context,
        )
        notice_deaths_only_in_next(iterator := iter(ours))
        return iterator

    def _next_load(self) -> Load | None:
        fresh = (load for load in self._expected if load not in self._in_flight)
        load, self._urgent = self._urgent or next(fresh, None), None
        self._in_flight.append(load)
        return load


class _Loads(Dataset[Any]):
    """What a worker runs. An error is returned, so that only a worker's death raises."""

    def __init__(self, loader: DataLoader[Any], fetch: Callable[[Load], Any]) -> None:
        self._dataset, self._start_worker, self._fetch = (
            loader.dataset,
            loader.worker_init_fn,
            fetch,
        )

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._start_worker:
            self._start_worker(number)

    def __getitem__(self, load: Load | None) -> tuple[Any, bytes | None]:
        try:
            return (self._fetch(load), generator_states()) if load else (None, None)
        except Exception as error:
            return _portable(error), None


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(summary(error))
    copy.add_note(f"In a DataLoader's worker:\n{''.join(traceback.format_exception(error))}")
    return copy


def _unchanged(value: Any) -> Any:
    return value
