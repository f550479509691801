"""Waits as a kubelet's readiness probe would: `probe.py URL`, or `probe.py ADDRESS SERVICE...`.

The second form waits for the first gRPC service, and then prints the health of each.
"""

import sys
import time
import urllib.request


def answers(url):
    try:
        return urllib.request.urlopen(url, timeout=5).status == 200
    except OSError:
        return False


def serves(address, service):
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30, wait_for_ready=True)
    return reply.status == reply.SERVING


target, *services = sys.argv[1:]
while not (serves(target, services[0]) if services else answers(target)):
    time.sleep(0.1)
print(*(serves(target, service) for service in services))
