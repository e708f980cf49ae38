"""A trainer's place in a job."""

from contextlib import suppress

from shoal.cluster.membership import Membership
from shoal.cluster.net.access import Access
from shoal.cluster.store.interface import StoreError
from shoal.cluster.view import TRAINER
from shoal.job.run import Run
from shoal.job.stores import open_store
from shoal.launch.local import Launcher
from shoal.process import lifeline
from shoal.process.settings import Settings


class JobHandle:
    def __init__(
        self,
        settings: Settings,
        launcher: Launcher | None = None,
        membership: Membership | None = None,
    ) -> None:
        """Register with the job. `launcher` runs the other roles, if the job is this process's own."""
        self.settings, self.launcher, self.access = settings, launcher, Access(settings)
        self.launched = launcher is not None or lifeline.held()  # so a master is on its way
        self.membership = membership or Membership(
            open_store(settings), TRAINER, settings.lease_ttl
        )
        self.membership.start()
        self.told_zero = ""  # whom the script has last been told is global zero

    def end_script(self, fit: int) -> None:
        """Let the masters and shards go once this fit, the script's last, has ended."""
        membership = self.membership
        while True:
            with suppress(StoreError):
                if (view := membership.refresh()).job.fit == fit and not view.script_end:
                    Run(membership).end_script(view.job, stopped=False)
                return
            membership.pause()

    def is_global_zero(self) -> bool:
        """Outside a fit. It is the job's choice, or else the oldest trainer that is left."""
        membership = self.membership
        membership.wait_for(lambda: membership.registered)
        view = membership.view
        trainers = [member.id for member in view.members.values() if member.role == TRAINER]
        zero = view.job.global_zero
        self.told_zero = zero if zero in trainers else next(iter(trainers), "")
        return self.told_zero == membership.id
