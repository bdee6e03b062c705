from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_on_cpu import attention, experts, four_bits, fp8

attention.install()
experts.install()
four_bits.install()
fp8.install()


class RefittableWorker(CPUWorker):
    """Naming it makes each worker process import this module."""
