"""kvflow inside SGLang: a transfer back end from prefill to decode, and a storage back end for HiCache."""
