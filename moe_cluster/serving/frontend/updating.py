"""`Update`: replaces the weights a layer at a time, while requests are answered."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from moe_cluster.calls import Description
from moe_cluster.checkpoint import Model
from moe_cluster.errors import ClusterError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from moe_cluster.serving.frontend.replica import Origin, Replica
from moe_cluster.serving.ingress import Ingress
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

Opener = Callable[[pb.UpdateRequest], tuple[Model, str]]  # It checks every header, and gives the model's fingerprint.

_REMEMBERED = 16  # fingerprints, by which a client knows services that an update has yet to reach for the same model
_RESTART_SECONDS = 900.0  # for which a replica that is down at the end is awaited


class Updater:
    def __init__(self, replicas: Sequence[Replica], ingress: Ingress, opener: Opener) -> None:
        self._replicas, self._ingress, self._opener = replicas, ingress, opener
        self._busy = False
        self._replacing: asyncio.Task[bool] | None = None

    async def update(self, request: pb.UpdateRequest, tell: Callable[[pb.UpdateProgress], Awaitable[object]]) -> None:
        """If its caller leaves, it stops after the layer that it is replacing."""
        if not request.model:
            raise InvalidArgumentError("model: expected a Hugging Face name, a folder or a URL, got none")
        if self._busy:
            raise ResourceExhaustedError("an update is running; wait for it, or stop its caller")
        self._busy = True
        try:
            if self._replacing:
                await asyncio.wait([self._replacing])
            await self._update(request, tell)
        finally:
            self._busy = False

    async def _update(self, request: pb.UpdateRequest, tell: Callable[[pb.UpdateProgress], Awaitable[object]]) -> None:
        model, fingerprint = await asyncio.to_thread(self._opener, request)
        next(iter(self._replicas[0].origins.values())).model.require_same_shapes(model)
        infos, done = await asyncio.to_thread(model.layer_infos), list[int]()
        earlier = dict.fromkeys((*self._description.earlier_fingerprints, self._description.model_fingerprint))
        self._ingress.serve(replace(self._description, earlier_fingerprints=tuple(earlier)[-_REMEMBERED:]))
        for info in infos:
            self._replacing = asyncio.create_task(self._replace(Origin(model, info)))
            try:
                skipped = await asyncio.shield(self._replacing)
            except Error as error:
                new = [n for n, replica in enumerate(self._replicas) if replica.origins[info.layer].model is model]
                state = f"layers {done} are new" + f", and so is layer {info.layer} on replicas {new}" * bool(new)
                remedy = "run the update again, or update to the old weights"
                raise type(error)(f"layer {info.layer} failed: {error}; {state}; {remedy}") from None
            done.append(info.layer)
            counts = {"done": len(done), "total": len(infos)}
            await tell(
                pb.UpdateProgress(layer=info.layer, weights_digest=info.weights_digest, skipped=skipped, **counts)
            )
        self._ingress.serve(replace(self._description, model=model.name, model_fingerprint=fingerprint))
        await self._all_ready()

    @property
    def _description(self) -> Description:
        assert self._ingress.description
        return self._ingress.description

    async def _replace(self, origin: Origin) -> bool:
        """Returns whether the source showed that no replica had anything to read."""
        info, layer = origin.info, origin.info.layer

        async def on(replica: Replica) -> bool:
            old = replica.origins[layer]
            unchanged = old.info == info and await asyncio.to_thread(old.model.same_source, origin.model, layer)
            await replica.replace(origin, unchanged)
            return unchanged

        outcomes = await asyncio.gather(*map(on, self._replicas), return_exceptions=True)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise failures[0]
        layers = tuple(info if old.layer == layer else old for old in self._description.layers)
        self._ingress.serve(replace(self._description, layers=layers))
        log.info("layer %d has weights %s%s", layer, info.weights_digest, ", as before" * all(outcomes))
        return all(outcomes)

    async def _all_ready(self) -> None:
        try:
            async with asyncio.timeout(_RESTART_SECONDS):
                while down := [replica for replica in self._replicas if not replica.ready]:
                    if self._ingress.admission.draining:
                        raise UnavailableError("the service is stopping")
                    await asyncio.sleep(0.1)
        except TimeoutError:
            cause = down[0].status().last_error
            raise ClusterError(f"all layers are new, but a replica has yet to start with them: {cause}") from None
