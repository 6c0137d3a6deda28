"""What the asynchronous plans share for a learner on a GPU."""

from flowrl import PlanConfig, Prefetch, Stream, TrainResult, TransferToDevice, option


class PrefetchConfig(PlanConfig):
    """A plan whose batches can be gathered, and copied to the devices, during the update before theirs."""

    prefetch_batches: int = option(
        0, "For a GPU: batches that are copied to it ahead of their update. Each adds to the weights' lag.", at_least=0
    )


@PrefetchConfig.plan_function
def prefetching(config: PrefetchConfig, plan: Stream[TrainResult]) -> Stream[TrainResult]:
    if not config.prefetch_batches:
        return plan
    plan = plan.insert_before("TrainOneStep", TransferToDevice(num_devices=config.num_devices))
    return plan.insert_before("TrainOneStep", Prefetch(config.prefetch_batches))
