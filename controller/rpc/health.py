"""gRPC's standard health service."""

import asyncio
from typing import Any

import grpc

from elastic_comm.controller.rpc.leadership import Leadership
from elastic_comm.errors import ConfigError

WATCH_EVERY_SECONDS = 0.1
WATCHERS_MAX = 64  # They need no token, and each wakes the event loop.


class HealthService:
    """Raises ConfigError without the package that has the service's messages."""

    def __init__(self, leadership: Leadership) -> None:
        try:
            from grpc_health.v1 import health_pb2
        except ImportError:
            raise ConfigError("health checks need: pip install grpcio-health-checking") from None
        self._leadership, self._watchers = leadership, 0
        self._reply: Any = health_pb2.HealthCheckResponse
        self._request: Any = health_pb2.HealthCheckRequest

    def add_to(self, server: grpc.aio.Server) -> None:
        codec = (self._request.FromString, self._reply.SerializeToString)
        watch: Any = self.Watch
        handlers: dict[str, Any] = {
            "Check": grpc.unary_unary_rpc_method_handler(self.Check, *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(watch, *codec),
        }
        service = grpc.method_handlers_generic_handler("grpc.health.v1.Health", handlers)
        server.add_generic_rpc_handlers([service])

    def _status(self, service: str) -> str:
        leadership = self._leadership
        healthy = {
            "": True,
            "liveness": True,
            "readiness": leadership.ready,
            "leader": leadership.leads,
        }
        if service not in healthy:
            return "SERVICE_UNKNOWN"
        return "SERVING" if healthy[service] else "NOT_SERVING"

    async def Check(self, request: Any, context: Any) -> Any:
        if (status := self._status(request.service)) == "SERVICE_UNKNOWN":
            sentence = "the health services are liveness, readiness and leader"
            await context.abort(grpc.StatusCode.NOT_FOUND, sentence)
        return self._reply(status=status)

    async def Watch(self, request: Any, context: Any) -> None:
        if self._watchers >= WATCHERS_MAX:
            sentence = f"at most {WATCHERS_MAX} clients can watch the controller's health"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, sentence)
        sent = None
        self._watchers += 1
        try:
            while True:
                if (status := self._status(request.service)) != sent:
                    sent = status
                    await context.write(self._reply(status=status))
                await asyncio.sleep(WATCH_EVERY_SECONDS)
        finally:
            self._watchers -= 1
