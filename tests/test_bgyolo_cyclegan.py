import csv
import math
import os

import pytest
import torch
from detection_data import SCENES, draw, snapshot, write
from offline import isolate_ultralytics, ultralytics_state  # noqa: F401
from PIL import Image
from safetensors.torch import load_file, save_file

isolate_ultralytics()
torchvision = pytest.importorskip("torchvision")
from unitfast.bgyolo import Generator, cyclegan, losses, train_cyclegan, vgg  # noqa: E402
from unitfast.bgyolo.networks import Discriminator  # noqa: E402
from unitfast.bgyolo.unpaired import Domain  # noqa: E402

pytestmark = pytest.mark.usefixtures("ultralytics_state")
TINY = {"width": 4, "blocks": 1, "imgsz": 32, "epochs": 2, "perceptual": 0, "device": "cpu"}


@pytest.fixture
def folders(tmp_path):
    for index, scene in enumerate(SCENES):
        draw(tmp_path / ("clear" if index == 0 else "degraded") / f"{index}.jpg", scene)
    return tmp_path / "degraded", tmp_path / "clear"


def logits(*probabilities):
    return torch.tensor(probabilities).logit()


def test_adversarial_losses_by_hand():
    real, fake = logits(0.5, 0.8), logits(0.25, 0.5)
    by_hand = -math.log(0.5 * 0.8) / 2 - math.log(0.75 * 0.5) / 2
    assert losses.discriminator_loss(real, fake).item() == pytest.approx(by_hand)
    assert losses.adversarial_loss(fake).item() == pytest.approx(1.5 * math.log(2))
    assert losses.adversarial_loss(torch.tensor([-200.0])) == 200  # where log(sigmoid) is infinite


def test_cycle_and_perceptual_losses_by_hand():
    image, rebuilt = torch.tensor([0.0, 0.5, 1.0, 0.25]), torch.tensor([0.25, 0.5, 0.5, 0.25])
    assert losses.cycle_loss(image, rebuilt) == (0.5 + 0 + 1 + 0) / 4  # on -1..1
    found = losses.perceptual_loss(lambda x: [4 * x, x.sum()], image, rebuilt)
    assert found == (1 + 0 + 4 + 0) / 4 + 0.25**2


def test_guidance_loss_by_hand():
    student = [torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([300.0], dtype=torch.half)]
    teacher = [torch.tensor([[1.0, 0.0], [0.0, 3.0]]), torch.tensor([0.0], dtype=torch.half)]
    assert losses.guidance_loss(student, teacher, [2, 0.5]) == 2 * (0 + 4 + 9 + 1) / 4 + 0.5 * 90000


def test_a_step_follows_equation_5():
    def features(x):
        return [3 * x.mean(1)]

    gan = cyclegan.CycleGAN(
        cyclegan.Settings(width=4, blocks=1, lr=0, perceptual=2), None, torch.device("cpu")
    )
    gan.features = features
    (enhance, degrade), (judge_u, judge_a) = gan.generators, gan.discriminators
    u, a = torch.rand(2, 1, 3, 32, 32)
    cycles = [(u, degrade(enhance(u))), (a, enhance(degrade(a)))]
    real, fake = (
        [x.sigmoid() for x in (judge_a(p), judge_u(q))] for p, q in ((a, u), (enhance(u), degrade(a)))
    )
    terms = {
        "adversarial": sum(-x.log().mean() for x in fake),
        "cycle": sum(((2 * x - 1) - (2 * y - 1)).abs().mean() for x, y in cycles),
        "perceptual": sum((features(x)[0] - features(y)[0]).square().mean() for x, y in cycles),
        "discriminator": sum(-x.log().mean() - (1 - y).log().mean() for x, y in zip(real, fake, strict=True)),
    }
    total = terms["adversarial"] + 10 * terms["cycle"] + 2 * terms["perceptual"]
    generators, judges = list(gan.generators.parameters()), list(gan.discriminators.parameters())
    wanted = torch.autograd.grad(total, generators, retain_graph=True)
    wanted += torch.autograd.grad(terms["discriminator"], judges)

    assert gan.step(u, a) == pytest.approx({name: term.item() for name, term in terms.items()}, rel=1e-5)
    for weight, gradient in zip(generators + judges, wanted, strict=True):
        if weight.ndim == 4:  # InstanceNorm leaves most biases only rounding noise
            assert (weight.grad - gradient).norm() < 1e-4 * gradient.norm()


def test_the_default_networks_have_cyclegans_sizes():
    with torch.device("meta"):
        counts = [sum(x.numel() for x in network().parameters()) for network in (Generator, Discriminator)]
    assert counts == [11_378_179, 2_764_737]


def test_a_generator_file_holds_its_sizes(tmp_path):
    generator, image = Generator(4, 2), torch.rand(1, 3, 33, 46)
    generator.save_checkpoint(tmp_path / "g.safetensors")
    found = Generator.from_checkpoint(tmp_path / "g.safetensors")(image)
    assert found.shape == image.shape
    assert torch.equal(found, generator(image))
    with pytest.raises(ValueError, match="is no generator"):
        Generator.from_checkpoint(write(tmp_path / "other.safetensors", "text"))


def test_an_interrupted_run_ends_with_the_same_bits(folders, tmp_path, monkeypatch):
    whole = train_cyclegan(*folders, tmp_path / "whole", **TINY)
    real, seen = cyclegan._epoch, []

    def stop_once(gan, domains, number, device):
        seen.append(number)
        if seen == [1, 2]:
            raise KeyboardInterrupt
        return real(gan, domains, number, device)

    monkeypatch.setattr(cyclegan, "_epoch", stop_once)
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train_cyclegan(*folders, run, **TINY)
    with pytest.raises(ValueError, match="width was 4 and is now 8"):
        train_cyclegan(*folders, run, **TINY | {"width": 8})
    assert train_cyclegan(*folders, run, **TINY).read_bytes() == whole.read_bytes()
    finished = snapshot(run)
    train_cyclegan(*folders, run, **TINY)
    assert (seen, snapshot(run)) == ([1, 2, 2], finished)
    assert Image.open(run / "samples" / "epoch2.jpg").size == (6 * 32, 4 * 32)


@pytest.mark.slow
def test_training_lowers_the_cycle_loss_and_leaves_damaged_files_out(folders, tmp_path, capsys):
    write(folders[1] / "broken.jpg", "no image")
    cycle = {}
    for weight in (0, 10):
        train_cyclegan(
            *folders, tmp_path / str(weight), **TINY | {"epochs": 15, "lr": 0.005, "cycle": weight}
        )
        with (tmp_path / str(weight) / "results.csv").open() as file:
            cycle[weight] = [float(row["cycle"]) for row in csv.DictReader(file)]
    assert cycle[10][-1] < min(cycle[10][0], *cycle[0])
    assert "1 clear images; left out 1 unreadable" in capsys.readouterr().out


def test_the_smaller_domain_repeats_evenly(folders):
    keys = Domain("degraded", folders[0], 32).shuffled_keys(7, torch.Generator())
    assert sorted([index for index, _ in keys].count(index) for index in range(3)) == [2, 2, 3]


def test_bad_input_is_refused_before_training(folders, tmp_path, monkeypatch):
    def refused(error, cause, clear=folders[1], **settings):
        with pytest.raises(error, match=cause):
            train_cyclegan(folders[0], clear, tmp_path / "run", **TINY | settings)
        assert not (tmp_path / "run").exists()

    def unreachable(*_):
        raise RuntimeError("no route")

    refused(ValueError, "holds no clear images", write(tmp_path / "empty" / "notes.txt", "").parent)
    refused(ValueError, "none of the clear images", write(tmp_path / "bad" / "a.png", "").parent)
    refused(FileNotFoundError, "do not exist", tmp_path / "absent")
    refused(ValueError, "no setting 'depth'", depth=3)
    refused(ValueError, "imgsz must be a whole number from 32", imgsz=16)
    refused(ValueError, "cycle must be a finite", cycle=-1)
    refused(FileNotFoundError, "VGG-16 weights .* do not exist", perceptual=1, vgg=tmp_path / "vgg.pth")
    save_file({"features.0.weight": torch.zeros(1)}, tmp_path / "part.safetensors")
    for file in (tmp_path / "part.safetensors", write(tmp_path / "vgg.pth", "<html>")):
        refused(ValueError, "holds no VGG-16 weights", perceptual=1, vgg=file)
    monkeypatch.setattr(vgg, "hf_hub_download", unreachable)
    refused(OSError, "could not be downloaded .no route.. Pass --vgg", perceptual=1)


@pytest.mark.slow
def test_features_are_torchvisions_second_and_fifth_pools(folders, tmp_path):
    """On random weights, or on the file that UNITFAST_VGG names."""
    stock = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for layer in stock:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    if file := os.environ.get("UNITFAST_VGG"):
        state = {name.removeprefix("features."): x for name, x in load_file(file).items()}
        assert not stock.load_state_dict(state, strict=False).missing_keys
    else:
        torch.save(stock.state_dict(prefix="features."), file := tmp_path / "vgg16.pth")
    image = torch.rand(1, 3, 32, 32)
    x = torchvision.models.VGG16_Weights.IMAGENET1K_V1.transforms(crop_size=32, resize_size=32)(image)
    pools = []
    for layer in stock:
        x = layer(x)
        pools += [x] * isinstance(layer, torch.nn.MaxPool2d)
    torch.testing.assert_close(vgg.VGGFeatures(file)(image), [pools[1], pools[4]])

    once = TINY | {"epochs": 1}
    without = train_cyclegan(*folders, tmp_path / "without", **once)
    guided = train_cyclegan(*folders, tmp_path / "with", vgg=file, **once | {"perceptual": 1})
    assert without.read_bytes() != guided.read_bytes()
