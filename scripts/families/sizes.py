"""The sizes of the tiny models: by the name of a setting, and what some families need beyond that."""

from typing import Any

Settings = dict[str, Any]

VOCABULARY = 272
# The families have many names for one size.
_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size "
    "encoder_hash_byte_group_vocab",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions max_source_positions",
    64: "mamba_d_ssm",
    48: "intermediate_size ffn_dim ffn_hidden_size d_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim n_inner "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size "
    "mlp_only_intermediate_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size hidden_size_global out_hidden_size vision_output_dim "
    "projector_input_dim projector_output_dim adapter_in_dim adapter_input_size adapter_out_dim base_channels "
    "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels downsample_hidden_size codebook_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank o_lora_rank "
    "mamba_chunk_size chunk_size shape_embed_dim pronunciation_embed_dim qk_head_dim index_head_dim",
    8: "head_dim d_head dim_head v_head_dim global_head_dim swa_head_dim kv_channels linear_key_head_dim "
    "linear_value_head_dim linear_head_dim mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_headdim "
    "mamba_d_state ssm_state_size state_size hidden_size_per_layer_input laurel_rank qk_rope_head_dim "
    "qk_nope_head_dim attention_head_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads "
    "linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "rotary_dim index_n_heads",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts zero_expert_num num_blocks",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers num_expert_group",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

_HYBRID = ["linear_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_THREE_AXES = _ROPE | {"mrope_section": [2, 1, 1]}
_TWICE_SHARED = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_WIDE_ATTENTION = {"attention_hidden_size": 64, "attention_head_dim": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 64}
# By the model type of a config, or of a part of one. Most defaults here are missing, or name layers that were cut.
SPECIAL: dict[str, Settings] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {"1": {"head_dim": 16}}},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 270, "<image>": 271}},
    "gemma3n_text": {"intermediate_size": 48},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid"] * 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "head_dim": 16,
        "index_num_heads": 1,
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 4},
    "qwen2_5_vl_text": {"rope_parameters": _THREE_AXES},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"attn_layers": ["local"] * 2, "num_hidden_layers": 2, "axial_pos_embds_dim": [16, 16]},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _TWICE_SHARED | _WIDE_ATTENTION,
    "zamba2": _TWICE_SHARED | _WIDE_ATTENTION | {"hybrid_layer_ids": [1, 2]},
    "zaya": {"num_experts_per_tok": 1},
}
# What a config cannot be made without.
REQUIRED: dict[str, Settings] = {
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}
}
