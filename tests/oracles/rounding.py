"""Runs auto-round for test_formats.py. Its `fake` export holds the dequantized weights."""

import json
import sys

import transformers

if __name__ == "__main__":
    from auto_round import AutoRound

    for name, (source, formats, options) in json.loads(sys.argv[1]).items():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options)
        rounder.quantize_and_save(name, format=",".join(["fake", *formats]), inplace=False)
