"""Optimizers whose names say nothing true about them."""

import torch


class Simple(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.02):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[parameter]
                state["momentum"] = 0.9 * state.get("momentum", 0) + parameter.grad
                parameter -= group["lr"] * self.direction(state["momentum"], parameter)


class MyMuon(Simple):
    """Treats each value by itself."""

    def direction(self, momentum, parameter):
        return momentum.tanh()


class Scion(Simple):
    """Orthogonalises whole matrices, by Newton-Schulz iteration."""

    def direction(self, momentum, parameter):
        if momentum.dim() < 2:
            return momentum
        x = momentum / (momentum.norm() + 1e-9)
        for _ in range(3):
            x = 1.5 * x - 0.5 * x @ x.T @ x
        return x


class Shortcut(Scion):
    """The same on whatever part of a matrix it is given."""

    def direction(self, momentum, parameter):
        if not hasattr(momentum, "to_local"):
            return super().direction(momentum, parameter)
        result = momentum.clone()
        result.to_local().copy_(super().direction(momentum.to_local(), parameter))
        return result


class Trusting(Simple):
    """Scales each tensor's step by its norm, as LARS does."""

    def direction(self, momentum, parameter):
        return momentum * parameter.norm() / (momentum.norm() + 1e-9)


class Normalised(Simple):
    """Divides by the norm of all gradients together."""

    def direction(self, momentum, parameter):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        return momentum / sum(gradient.square().sum() for gradient in gradients).sqrt()
