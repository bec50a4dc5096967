"""Each entry's advice is given for a real program, and following it ends the finding."""

import io
from functools import partial

import accelerate
import diffusers
import lightning
import pytest
import torch
import torchmetrics
import transformers
from finding import findings
from torch import distributions, nn
from torch.utils.data import DataLoader
from torchmetrics import classification

import obsrt
from obsrt.analysis.switches import SWITCHES

STEPS = 12
LARGE = 2**15  # floats, for an upload that is worth pinning
TINY_MODEL = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

FIXABLE = []  # an entry's name, and a program that takes `fixed`
UNFIXABLE = []  # an entry's name, and a program


def shows(name, **variant):
    def register(program):
        label = "-".join(getattr(x, "__name__", str(x)) for x in (program, *variant.values()))
        cases = FIXABLE if SWITCHES[name].exists else UNFIXABLE
        cases.append(pytest.param(name, partial(program, **variant), id=f"{name}-{label}"))
        return program

    return register


@pytest.fixture
def found(gpu, tmp_path, monkeypatch):
    """A program's findings about copies and syncs."""
    monkeypatch.chdir(tmp_path)
    # The Trainer leaves its precision in the environment.
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")

    def found(program):
        try:
            with obsrt.start(port=None, probe="native") as session:
                program()
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            accelerate.state.GradientState._reset_state()
        kinds = ("sync", "round_trip", "repeated_upload", "tiny_copies", "unpinned_upload")
        return [each for each in findings(session) if each.kind in kinds]

    return found


def steps():
    for step in range(STEPS):
        with obsrt.step():
            yield step


def rand(*shape):
    return torch.rand(shape, device="cuda")


def layer_with_gradients():
    layer = nn.Linear(2, 1, device="cuda")
    layer(rand(2)).backward()
    return layer


# torch


@shows("overflow flag", optimizer=torch.optim.AdamW)
@shows("overflow flag", optimizer=torch.optim.SGD)
def scale_the_loss(fixed, optimizer):
    layer, scaler = nn.Linear(2, 1, device="cuda"), torch.amp.GradScaler(init_scale=1.0)
    optimizer = optimizer(layer.parameters(), fused=fixed)
    for _ in steps():
        scaler.scale(layer(rand(2))).backward()
        scaler.step(optimizer)
        scaler.update()


@shows("loss scale")
def read_the_scale(fixed):
    scaler = torch.amp.GradScaler()
    scaler.scale(rand(1))
    for step in steps():
        if not fixed or step % 10 == 0:
            scaler.get_scale()


@shows("step counters", optimizer=torch.optim.AdamW, foreach=True)
@shows("step counters", optimizer=torch.optim.Adam, foreach=False)
@shows("step counters", optimizer=torch.optim.Adamax, foreach=True)
@shows("step counters", optimizer=torch.optim.Adagrad, foreach=True)
@shows("step counters", optimizer=torch.optim.RAdam, foreach=True)
def resume(fixed, optimizer, foreach):
    optimizer, file = optimizer(layer_with_gradients().parameters(), foreach=foreach), io.BytesIO()
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    optimizer.load_state_dict(torch.load(file, map_location="cpu" if fixed else "cuda"))
    for _ in steps():
        optimizer.step()


@shows("step counters", optimizer=torch.optim.Adam)
@shows("learning rate", optimizer=torch.optim.SGD)
@shows("learning rate", optimizer=torch.optim.RMSprop)
@shows("learning rate", optimizer=torch.optim.Adadelta)
def give_a_learning_rate(fixed, optimizer):
    optimizer = optimizer(layer_with_gradients().parameters(), lr=0.1 if fixed else rand())
    for _ in steps():
        optimizer.step()


@shows("adafactor")
def step_adafactor():
    optimizer = torch.optim.Adafactor(layer_with_gradients().parameters())
    for _ in steps():
        optimizer.step()


@shows("averaged model", device="cuda")
@shows("averaged model", device=None)
def average(device):
    layer = nn.Linear(2, 1, device="cuda")
    ema = torch.optim.swa_utils.get_ema_multi_avg_fn()
    averaged = torch.optim.swa_utils.AveragedModel(layer, device, multi_avg_fn=ema)
    for _ in steps():
        averaged.update_parameters(layer)


@shows("distribution validation")
def sample(fixed):
    for _ in steps():
        policy = distributions.Categorical(logits=rand(4, 3), validate_args=not fixed)
        policy.log_prob(policy.sample())


@shows("distribution number")
def give_a_scale(fixed):
    scale = rand() if fixed else 1.0
    for _ in steps():
        distributions.Normal(rand(3), scale, validate_args=False)


@shows("covariance")
def give_a_covariance(fixed):
    covariance = torch.eye(3, device="cuda")
    normal = partial(distributions.MultivariateNormal, rand(3), validate_args=False)
    for _ in steps():
        if fixed:
            normal(scale_tril=torch.linalg.cholesky_ex(covariance).L)
        else:
            normal(covariance)


@shows("causal mask")
def mask(fixed):
    model = nn.Transformer(4, 2, 1, 1, 4, batch_first=True, device="cuda")
    causal = model.generate_square_subsequent_mask(3, device="cuda")
    hints = {"src_is_causal": False, "tgt_is_causal": True} if fixed else {}
    for _ in steps():
        model(rand(1, 3, 4), rand(1, 3, 4), src_mask=rand(3, 3), tgt_mask=causal, **hints)


@shows("gradient norm")
def clip(fixed):
    layer = layer_with_gradients()
    for _ in steps():
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0, error_if_nonfinite=not fixed)


@shows("batch norm")
def normalize(fixed):
    norm = nn.BatchNorm1d(2, momentum=0.1 if fixed else None, device="cuda")
    for _ in steps():
        norm(rand(4, 2))


# accelerate


def load_with_accelerate(loader, non_blocking=True):
    config = accelerate.DataLoaderConfiguration(non_blocking=non_blocking)
    list(
        zip(steps(), accelerate.Accelerator(dataloader_config=config).prepare(loader), strict=True)
    )


@shows("accelerate upload", width=2)
@shows("accelerate upload", width=LARGE)
def prepare_a_loader(fixed, width):
    load_with_accelerate(DataLoader(torch.rand(STEPS, width), pin_memory=fixed), fixed)


def loader_of_pieces(fixed):
    rows = [list(torch.rand(10, 2)) for _ in range(STEPS)]
    return DataLoader(rows, collate_fn=(lambda batch: torch.stack(batch[0])) if fixed else None)


@shows("accelerate pieces")
def prepare_pieces(fixed):
    load_with_accelerate(loader_of_pieces(fixed))


def loader_with_a_constant(fixed):
    constants = [] if fixed else [torch.rand(2)]
    return DataLoader(torch.rand(STEPS, 2), collate_fn=lambda x: [torch.stack(x), *constants])


@shows("constant in a batch")
def prepare_a_constant(fixed):
    load_with_accelerate(loader_with_a_constant(fixed))


# transformers


class Regressor(nn.Module):
    main_input_name = "features"

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, features, labels):
        logits = self.layer(features)
        return {"loss": (logits.sum(-1) - labels).square().mean(), "logits": logits}


def trainer(**options):
    """With the switches set that are not under test."""
    options = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_nan_inf_filter": False,
        "accelerator_config": {"non_blocking": True},
        **options,
    }
    arguments = transformers.TrainingArguments("out", **options)
    arguments._n_gpu = 1  # or else it spreads over all GPUs, with DataParallel
    rows = [{"features": torch.rand(2), "labels": 0.5} for _ in range(2 * STEPS)]
    return transformers.Trainer(
        Regressor(), arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}
    )


@shows("nan filter")
def filter_the_loss(fixed):
    trainer(logging_nan_inf_filter=not fixed).train()


@shows("accelerate upload")
def upload_for_the_trainer(fixed):
    trainer(accelerator_config={"non_blocking": fixed}).train()


@shows("overflow flag")
def train_in_fp16(fixed):
    trainer(fp16=True, optim="adamw_torch_fused" if fixed else "adamw_torch").train()


@shows("trainer logging")
def log_with_the_trainer(fixed):
    trainer(logging_steps=10 if fixed else 1).train()


@shows("token count")
def count_tokens(fixed):
    trainer(include_num_input_tokens_seen="no" if fixed else "all").train()


@shows("predictions")
def keep_predictions(fixed):
    trainer(eval_accumulation_steps=None if fixed else 1).evaluate()


@shows("padding across processes")
def evaluate():
    trainer().evaluate()


@shows("encoding upload", width=2)
@shows("encoding upload", width=LARGE)
def upload_an_encoding(fixed, width):
    def encode(rows):
        return transformers.BatchEncoding({"input_ids": torch.stack(rows)})

    loader = DataLoader(torch.randint(32, (STEPS, width)), collate_fn=encode, pin_memory=fixed)
    for _, batch in zip(steps(), loader, strict=True):
        batch.to("cuda", non_blocking=fixed)


def tokens():
    return torch.randint(3, 32, (2, 4), device="cuda")


def decoder():
    config = transformers.LlamaConfig(**TINY_MODEL, pad_token_id=0)
    return transformers.LlamaForCausalLM(config).cuda()


@shows("encoder padding")
def encode(fixed):
    model, ids = transformers.BertModel(transformers.BertConfig(**TINY_MODEL)).cuda(), tokens()
    for _ in steps():
        model(ids, attention_mask=None if fixed else torch.ones_like(ids))


@shows("decoder padding", masked=True)
@shows("decoder padding", masked=False)
def decode(masked):
    model, ids = decoder(), tokens()
    for _ in steps():
        model(ids, attention_mask=torch.ones_like(ids) if masked else None, use_cache=False)


@shows("stopping test", num_beams=1)
@shows("stopping test", num_beams=2)
@shows("late stopping test", cache_implementation="static")
def generate(**options):
    if "cache_implementation" in options:
        options["compile_config"] = transformers.CompileConfig(backend="eager", mode=None)
    decoder().generate(tokens(), min_new_tokens=STEPS, max_new_tokens=STEPS, **options)


class Streamer:
    def put(self, tokens):
        pass

    def end(self):
        pass


@shows("streamer")
def stream(fixed):
    generate(streamer=None if fixed else Streamer())


@shows("generation set-up")
def generate_often():
    model = decoder()
    for _ in steps():
        model.generate(tokens(), max_new_tokens=1)


# Lightning


def fit(log=lambda module, loss: None, loader=None, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def training_step(self, batch, index):
            loss = (self.weight * batch[0]).mean()
            log(self, loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(
        devices=1,
        max_epochs=1,
        logger=lightning.pytorch.loggers.CSVLogger("logs"),
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    ).fit(Module(), loader or DataLoader(torch.rand(STEPS, 2)))


@shows("logged value")
def log_to_the_bar(fixed):
    fit(lambda module, loss: module.log("loss", loss, prog_bar=not fixed))


@shows("logged value")
def log_each_epoch(fixed):
    fit(
        lambda module, loss: module.log("a", loss, prog_bar=True, on_step=not fixed, on_epoch=fixed)
    )


@shows("logged value")
def log_to_a_logger(fixed):
    fit(lambda module, loss: module.log("loss", loss), log_every_n_steps=10 if fixed else 1)


@shows("logged number")
def log_a_number(fixed):
    fit(lambda module, _: module.logger.log_metrics({"lr": 0.1}) if fixed else module.log("a", 0.1))


@shows("lightning upload")
def fit_large_batches(fixed):
    fit(loader=DataLoader(torch.rand(STEPS, LARGE), pin_memory=fixed))


@shows("lightning pieces")
def fit_pieces(fixed):
    fit(loader=loader_of_pieces(fixed))


@shows("constant in a batch")
def fit_a_constant(fixed):
    fit(loader=loader_with_a_constant(fixed))


# diffusers


@shows("unipc", scheduler=diffusers.UniPCMultistepScheduler)
def denoise(scheduler, device="cuda"):
    scheduler, image = scheduler(), rand(1, 1, 2, 2)
    scheduler.set_timesteps(STEPS + 2, device=device)
    for timestep in scheduler.timesteps:
        image = scheduler.step(image / 10, timestep, scheduler.scale_model_input(image, timestep))[
            0
        ]


@shows("timesteps on the device", scheduler=diffusers.DDPMScheduler)
@shows("timesteps on the device", scheduler=diffusers.DDIMScheduler)
@shows("timesteps on the device", scheduler=diffusers.PNDMScheduler)
@shows("timesteps on the device", scheduler=diffusers.LCMScheduler)
def place_the_timesteps(fixed, scheduler):
    denoise(scheduler, None if fixed else "cuda")


@shows("timesteps on the device", other=diffusers.EulerDiscreteScheduler)
@shows("timesteps on the device", other=diffusers.DPMSolverMultistepScheduler)
def change_the_scheduler(fixed, other):
    denoise(other if fixed else diffusers.DDIMScheduler)


def add_noise(scheduler, device):
    for _ in steps():
        scheduler.add_noise(rand(2, 2), rand(2, 2), torch.randint(1000, (2,), device=device))


@shows("timesteps on the host", scheduler=diffusers.DDPMScheduler)
@shows("timesteps on the host", scheduler=diffusers.DDIMScheduler)
def draw_timesteps(fixed, scheduler):
    add_noise(scheduler(), "cuda" if fixed else "cpu")


@shows("timestep search", scheduler=diffusers.EulerDiscreteScheduler)
@shows("noise from a sampler", scheduler=diffusers.EulerDiscreteScheduler)
@shows("noise from a sampler", scheduler=diffusers.EulerAncestralDiscreteScheduler)
@shows("noise from a sampler", scheduler=diffusers.DPMSolverMultistepScheduler)
def train_with_a_sampler(fixed, scheduler):
    add_noise(diffusers.DDPMScheduler() if fixed else scheduler(), "cuda")


@shows("timestep search")
def begin_sampling(fixed):
    scheduler = diffusers.EulerDiscreteScheduler()
    for _ in steps():
        scheduler.set_timesteps(2, device="cuda")
        if fixed:
            scheduler.set_begin_index(0)
        scheduler.scale_model_input(rand(2), scheduler.timesteps[0])


# torchmetrics


def scores_and_labels(*shape):
    return rand(*shape), torch.randint(2, shape, device="cuda")


@shows("metric validation", metric=classification.BinaryF1Score)
@shows("metric validation", metric=classification.MultilabelAccuracy, num_labels=3)
def validate(fixed, metric, **options):
    metric = metric(validate_args=not fixed, **options).cuda()
    for _ in steps():
        metric.update(*scores_and_labels(8, 3))


@shows("metric of each batch", metric=classification.BinaryAUROC)
@shows("metric of each batch", metric=torchmetrics.R2Score)
def call_a_metric(fixed, metric):
    metric = metric().cuda()
    for _ in steps():
        (metric.update if fixed else metric)(*scores_and_labels(8))
    metric.compute()


@shows("metric nan test")
def take_a_mean(fixed):
    metric = torchmetrics.MeanMetric(nan_strategy="disable" if fixed else "warn").cuda()
    for _ in steps():
        metric.update(rand())


@shows("metric number", metric=torchmetrics.MeanMetric)
@shows("metric number", metric=torchmetrics.SumMetric)
def aggregate_a_number(fixed, metric):
    metric = metric(nan_strategy="disable").cuda()
    for _ in steps():
        metric.update(rand() if fixed else 0.5)


@shows("class counts")
def count_classes():
    metric = classification.MulticlassAccuracy(3, validate_args=False).cuda()
    for _ in steps():
        metric.update(rand(8, 3), torch.randint(3, (8,), device="cuda"))


def advised(found, name):
    return [each for each in found if each.advice == SWITCHES[name].advice]


@pytest.mark.parametrize(("name", "program"), FIXABLE)
def test_a_switch_is_named_and_ends_its_finding(found, name, program):
    before = found(partial(program, fixed=False))
    named = advised(before, name)
    assert named, before
    assert all(each.can_change for each in named)

    # By place, so that neither another kind of finding there nor one elsewhere passes for a cure.
    def places(found):
        return {(each.inner or each.site)[:3] for each in found}

    assert places(found(partial(program, fixed=True))) <= places(before) - places(named)


@pytest.mark.parametrize(("name", "program"), UNFIXABLE)
def test_a_finding_with_no_switch_is_explained_and_ranks_last(found, name, program):
    def with_a_cheap_fault():
        program()
        # Steps that came only now would make set-up of all that the program did.
        for _ in steps() if obsrt.current_session().snapshot().steps_ended else range(STEPS):
            rand().item()

    every = found(with_a_cheap_fault)
    named = advised(every, name)
    assert named, every
    assert not any(each.can_change for each in named)
    (own,) = (each for each in every if each.site.function == "with_a_cheap_fault")
    assert every.index(own) < every.index(named[0])


def test_every_entry_has_a_program():
    assert {case.values[0] for case in FIXABLE + UNFIXABLE} == set(SWITCHES)


def test_no_two_entries_give_the_same_advice():
    """The tests above tell entries apart by it."""
    assert len({switch.advice for switch in SWITCHES.values()}) == len(SWITCHES)


def test_a_check_that_validate_args_does_not_end_is_not_put_down_to_it(found):
    def program():
        covariance = torch.eye(3, device="cuda")
        for _ in steps():
            distributions.LowRankMultivariateNormal(rand(3), covariance, rand(3) + 1, False)
            distributions.MultivariateNormal(rand(3), covariance, validate_args=False)

    every = found(program)
    assert len(every) == 2
    assert advised(every, "distribution validation") == []


def test_an_unknown_line_of_a_library_says_whose_it_is(found):
    def program():
        for _ in steps():
            transformers.utils.to_numpy(rand(2))

    (finding,) = found(program)
    assert not finding.can_change
    assert "a change in transformers" in finding.advice
