"""The fields of OpenAI's API and of the engines' own servers that change a response, and that gRPC cannot carry.

A request with one goes to an HTTP worker, or gets a 400. Each is listed with the values that ask for nothing.
"""

from corral.gateway.apis.base import Refusals

OPENAI: Refusals = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "web_search_options": (),
}
VLLM: Refusals = {
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structural_tag"), ()),
    **dict.fromkeys(("cache_salt", "chat_template", "logits_processors", "prompt_embeds"), ()),
    **dict.fromkeys(("repetition_detection", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("documents", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("ec_transfer_params", "kv_transfer_params", "vllm_xargs"), ({},)),
    **dict.fromkeys(("media_io_kwargs", "mm_processor_kwargs"), ({},)),
    **dict.fromkeys(("return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("use_beam_search", "watermarking"), (False,)),
    "length_penalty": (1,),
    "thinking_token_budget": (-1,),
}
#: At the top of a body, in /generate as in SGLang's OpenAI routes.
SGLANG: Refusals = {
    **dict.fromkeys(("cache_salt", "extra_key", "custom_logit_processor", "lora_path", "session_params"), ()),
    **dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch"), ()),
    **dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds", "token_ids_logprob"), ([],)),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts"), (False,)),
}
SGLANG_SAMPLING: Refusals = {"custom_params": ({},), "min_new_tokens": (0,), "sampling_seed": (), "stop_regex": ()}
LLAMA_CPP: Refusals = {
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "n_probs", "xtc_probability"), (0,)),
    **dict.fromkeys(("n_predict", "top_n_sigma"), (-1,)),
    **dict.fromkeys(("repeat_penalty", "typical_p"), (1,)),
    "grammar": ("",),
    "lora": ([],),
    "samplers": (),
}
