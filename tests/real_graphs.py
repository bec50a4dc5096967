"""Checks a real model as an imported graph, against eager PyTorch and autograd."""

import torch

import obsrt


def check_as_graph(model, batch, weights, directory):
    torch.export.save(torch.export.export(model, (batch,)), directory / "model.pt2")
    graph = obsrt.Graph()
    (output,) = graph.import_program(directory / "model.pt2", "net")
    expected = model(batch)
    seed = torch.randn_like(expected)
    gradients = graph.add_gradients(output, [f"net/{name}" for name in weights], seed)
    with obsrt.GraphSession(graph) as session:
        results = session.run([output, *gradients], {"net/x": batch})
    by_autograd = torch.autograd.grad(expected, [model.get_parameter(x) for x in weights], seed)
    torch.testing.assert_close(results, [expected, *by_autograd])
