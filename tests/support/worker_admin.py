"""A client for the admin service of Corral's own worker. `url` is `grpc://HOST:PORT` or `HOST:PORT`."""

import grpc

from corral_protos import worker_admin_pb2 as pb
from corral_protos.worker_admin_pb2_grpc import WorkerAdminStub
from tests.support.waiting import wait_for


def records(url, id_prefix=""):
    """The worker's recent `Record`s, oldest first."""
    with grpc.insecure_channel(url.removeprefix("grpc://")) as channel:
        return list(WorkerAdminStub(channel).ListRecords(pb.ListRecordsRequest(id_prefix=id_prefix)).records)


def holdings(url):
    with grpc.insecure_channel(url.removeprefix("grpc://")) as channel:
        return WorkerAdminStub(channel).GetHoldings(pb.GetHoldingsRequest())


def wait_idle(url):
    """Wait until it holds nothing. Its records are final then; a source's may lag the client's answer."""
    wait_for(lambda: holdings(url) == pb.Holdings(), lambda: f"{url} to hold nothing, not:\n{holdings(url)}")
