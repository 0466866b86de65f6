"""What goes wrong during the soak. Each fault puts right what it broke before it returns."""

import asyncio
from dataclasses import dataclass
from random import Random

from stepwire_temporal.testing import Proxy, Stack


@dataclass
class Saboteur:
    stack: Stack
    random: Random
    workers_line: Proxy
    viewers_line: Proxy

    def any_worker(self):
        return self.random.choice(self.stack.workers)

    async def linger(self, longest):
        await asyncio.sleep(self.random.uniform(0, longest))

    async def kill(self, process):
        await process.kill()
        await self.linger(1)
        await process.start()


async def kill_worker(saboteur):
    await saboteur.kill(saboteur.any_worker())


async def freeze_worker(saboteur):
    """About half of these outlast the heartbeat timeout, and leave stale attempts."""
    worker = saboteur.any_worker()
    await worker.freeze()
    await saboteur.linger(7)
    await worker.thaw()


async def deploy_worker(saboteur):
    worker = saboteur.any_worker()
    await worker.stop(timeout=120)
    await worker.start()


async def kill_relay(saboteur):
    await saboteur.kill(saboteur.stack.relay)


async def kill_gateway(saboteur):
    await saboteur.kill(saboteur.random.choice(saboteur.stack.gateways))


async def kill_temporal(saboteur):
    await saboteur.kill(saboteur.stack.temporal)


async def lose_acknowledgements(saboteur):
    await saboteur.workers_line.hold(replies_only=True)
    await saboteur.linger(0.5)
    await saboteur.workers_line.cut()
    await saboteur.workers_line.release()


async def lag_worker(saboteur):
    await saboteur.workers_line.hold(replies_only=True)
    await saboteur.linger(2)
    await saboteur.workers_line.release()


async def cut_viewers(saboteur):
    await saboteur.viewers_line.cut()


FAULTS = {
    kill_worker: 3,
    freeze_worker: 3,
    deploy_worker: 1,
    kill_relay: 2,
    kill_gateway: 2,
    kill_temporal: 1,
    lose_acknowledgements: 3,
    lag_worker: 3,
    cut_viewers: 3,
}
