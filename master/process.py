"""A master's process: it stands by, and leads whenever it wins the election."""

from functools import partial

from shoal.cluster.membership import Membership
from shoal.cluster.peers import Peers
from shoal.cluster.server import Server
from shoal.cluster.store.interface import StoreError
from shoal.cluster.view import MASTER, MASTER_KEY
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.job.folder import prepare_folder
from shoal.job.record import DeposedError
from shoal.job.run import Run
from shoal.job.stores import open_store
from shoal.master.reporting.figures import master_figures
from shoal.master.reporting.historian import Historian
from shoal.master.service import MasterService
from shoal.master.term import Term
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.process.waiting import wait_out
from shoal.proto import master_pb2_grpc


def run_master(settings: Settings) -> int:
    if not settings.dir:
        raise ShoalError("A master needs the job's folder. Pass --dir DIR.")
    wait_out(partial(prepare_folder, settings.dir), settings.storage_timeout)
    server = Server(settings, MASTER, open_store(settings))
    membership = server.membership
    service, peers = MasterService(membership), Peers(membership, server.access)
    master_pb2_grpc.add_MasterServicer_to_server(service, server.grpc)
    historian = Historian(membership, service.status, settings.dir)
    historian.start()
    try:
        server.start(lambda: master_figures(membership.view, service.status()))
        campaign(membership, peers, service, settings, settings.dir)
        return Run(membership).exit_status()
    finally:
        historian.close()
        server.close()
        peers.close()


def campaign(
    membership: Membership,
    peers: Peers,
    service: MasterService,
    settings: Settings,
    folder: Location,
) -> None:
    """Return when the job is over, or this master has been told to leave."""
    run, wanted = Run(membership), None

    def done() -> bool:
        return run.over or membership.leaving

    def may_lead() -> bool:
        master = membership.view.master
        return membership.registered and (not master or master.id == membership.id)

    while not done():
        if not membership.wait_for(lambda: may_lead() or done(), 1.0):
            membership.say_waiting()
            continue
        try:
            view = membership.refresh()
            if done() or not may_lead():
                continue
            if view.master and view.master.id == membership.id:
                term = Term(membership, peers, settings, folder, view, wanted)
                wanted = term.lead(service)
                membership.refresh()
            else:
                candidate, lease = membership.id.encode(), membership.lease
                if not lease or not membership.store.write(
                    MASTER_KEY, candidate, lease=lease, expect={MASTER_KEY: 0}
                ):
                    membership.pause()
        except DeposedError:
            log.debug("its term is over")
        except StoreError as error:
            log.debug("%s", error)
            membership.pause()
        finally:
            service.serve(None)
