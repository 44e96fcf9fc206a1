"""The script that every launcher restarts: two gloo ranks, DDP, AdamW, 20 ms a step, a save every 10 steps.

    python restart_trainer.py CHECKPOINTS STAMPS

It knows nothing of any launcher. It appends a clock reading to STAMPS at its first line and after each step.
"""

import os
import sys
import time

RANK = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
STAMPS = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def stamp(event):
    os.write(STAMPS, f"{event} {RANK} {os.getpid()} {time.monotonic()}\n".encode())


def main(folder):
    stamp("entry")
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", rank=RANK, world_size=2)
    stamp("joined")
    layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    os.makedirs(folder, exist_ok=True)
    saved = [name for name in os.listdir(folder) if os.path.exists(f"{folder}/{name}/.complete")]
    step = max((int(name.removeprefix("step-")) for name in saved if name.startswith("step-")), default=0)
    if step:
        state = torch.load(f"{folder}/step-{step}/state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    stamp("loaded")
    while True:
        step += 1
        time.sleep(0.02)  # as a host waits for its device
        loss = (model(torch.randn(256, 64)) - torch.randn(256, 1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        stamp("step")
        if RANK == 0:
            print(f"step={step} loss={loss.item():.4f}", flush=True)
        if RANK == 0 and step % 10 == 0:
            os.makedirs(f"{folder}/step-{step}", exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, f"{folder}/step-{step}/state.pt")
            open(f"{folder}/step-{step}/.complete", "w").close()


if __name__ == "__main__":
    main(sys.argv[1])
