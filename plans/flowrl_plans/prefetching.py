"""What the asynchronous plans share for a learner on a GPU."""

from flowrl import PlanConfig, Prefetch, Stream, TrainResult, TransferToDevice, option


class PrefetchConfig(PlanConfig):
    """A plan whose batches can be gathered, and copied to the devices, during the update before theirs."""

    prefetch_batches: int = option(
        0,
        "How many batches are copied to a GPU ahead of their update. Each makes the experience older by one batch.",
        at_least=0,
    )


@PrefetchConfig.plan_function
def prefetching(config: PrefetchConfig, plan: Stream[TrainResult]) -> Stream[TrainResult]:
    if not config.prefetch_batches:
        return plan
    plan = plan.insert_before("TrainOneStep", TransferToDevice(num_devices=config.num_devices))
    return plan.insert_before("TrainOneStep", Prefetch(config.prefetch_batches))
