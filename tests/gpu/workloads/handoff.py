import torch

from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.gpu.handoff import Handoff, fetch_kernel, random_experts


def posting(gpu):
    cpu, hidden_size, top_k = select_cpu(1), 7168, 8
    experts = random_experts(cpu, top_k, hidden_size, 32)
    handoff = Handoff(gpu, cpu, hidden_size, top_k, 1, "blocking")
    hidden, weights = torch.empty(1, hidden_size, dtype=torch.bfloat16), torch.empty(1, top_k)
    for expert_map in (None, torch.empty(top_k, dtype=torch.int32)):
        with handoff.session():
            handoff.submit(experts, hidden, torch.empty(1, top_k, dtype=torch.int32), weights, expert_map)
    gpu.launch(fetch_kernel, (1,), weights, weights, top_k, BLOCK=1024)
