"""A trainer's place in a job."""

from shoal.cluster.membership import Membership
from shoal.cluster.net.access import Access
from shoal.cluster.view import TRAINER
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

    def is_oldest(self) -> bool:
        """Whether this is the first trainer to have registered, of those that are left."""
        membership = self.membership
        membership.wait_for(lambda: membership.registered)
        trainers = (m.id for m in membership.view.members.values() if m.role == TRAINER)
        return next(trainers, None) == membership.id
