"""transformers' eager forward pass over a prompt and an answer, with what it computed on the way."""

import torch

from tests.support.oracle import Oracle


def eager_oracle(folder):
    oracle = Oracle(folder)
    oracle.model.set_attn_implementation("eager")
    return oracle


@torch.no_grad()
def eager_pass(oracle, messages, answer_ids=(), **processor_kwargs):
    """The model's output, with attentions and hidden states, and the batch that went in."""
    batch = oracle.inputs(messages, **processor_kwargs)
    answer = torch.tensor([list(answer_ids)], dtype=torch.int64)
    more = {"input_ids": answer, "attention_mask": torch.ones_like(answer), "mm_token_type_ids": answer * 0}
    batch.update({name: torch.cat([batch[name], more[name]], 1) for name in more if name in batch})
    return oracle.model(**batch, output_attentions=True, output_hidden_states=True), batch


def pattern_of(output):
    """[layers, heads, queries, keys]"""
    return torch.cat(output.attentions)
