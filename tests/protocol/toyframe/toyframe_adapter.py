"""The toy framework's adapter, written as another package would write it."""

import os


def install(module, job):
    loop = module.Loop
    fit, update, save_own = loop.fit, loop.update, loop.save_own

    def adapted_fit(self, resume=None):
        run = self.run = job.new_run(self.folder)
        newest = [str(path) for path in self.own_saves()[-1:]]
        self.folder = run.save_folder
        resume = run.resume_from(resume, [str(resume)] == newest)
        if run.start_from:
            self.load(run.start_from)
            self.step = 0
        fit(self, resume)
        run.finish(self.step)

    def started(self):
        can = {"steps", "resume", "save", "skip"}
        self.run.begin(self.step, self.total, leader=True, add_up=lambda values: values, can=can)

    def stepped(self, loss):
        with job.guard("read the metrics"):
            if str(self.step) == os.environ.get("ADAPTER_FAILS_AT"):
                raise KeyError("a field that has moved")
            self.run.metrics(self.step, {"weight": self.weight, "note": "text"})
        if self.run.step(self.step, loss, loss):
            self.run.save(self.step, f"toy-{self.step}", self.write)

    def adapted_save(self):
        with self.run.own_save(self.step, f"{self.folder}/toy-{self.step}", f"toy-{self.step}"):
            save_own(self)

    loop.fit, loop.started, loop.stepped, loop.save_own = adapted_fit, started, stepped, adapted_save
    loop.update = lambda self: None if self.run.should_skip(self.step) else update(self)
