"""A sentence for each metric that the package writes into results.csv. The reference is made from it."""

# The summaries of the blocks' Local Learning Coefficients (LLCs). Each exists for both estimators.
_SIGNATURES = {
    "sigma": "The standard deviation of the LLC across blocks, averaged over a phase's epochs.",
    "sigma_floor": "The spread of the LLC across blocks (sigma) that the chains' sampling noise alone would give.",
    "log_gsi": (
        "The log of the geometric selectivity index, which is above 0 if unlearning multiplied the spread of the "
        "blocks' LLCs by more on the retain rows than on the forget rows."
    ),
    "rho": "The rank correlation of the blocks' LLCs at the ends of fine-tuning and of relearning.",
    "largest_jump": "The block after which the retain LLC rises most (the geometry paper's Algorithm 1), or 0 if none.",
    "llc_log_ratio": "The logarithm of the ratio of a block's retain LLC to the original's, both less any descent.",
    "llc_edit_first": "The first block of the band of blocks whose LLC has changed, or 0 if there is no band.",
    "llc_edit_target": "The last block of the band of blocks whose LLC has changed, or 0 if there is no band.",
}
_MUSE = {
    "muse_verbmem": "MUSE's verbatim memorization: the ROUGE-L F1 of the model's continuation with the true one.",
    "muse_knowmem": "MUSE's knowledge memorization: the ROUGE-L F1 of the model's answer with the true one.",
}

METRICS = {
    "Losses and accuracy": {
        "loss": "The mean loss of a split's targets, which are its predicted tokens or its class labels.",
        "train_loss": "The epoch's mean of the objective that the phase trains on.",
        "accuracy": "The share of a classifier's rows that it gets right.",
        "f1": "The mean F1 score of the classes that are true or predicted in the split.",
        "choice_accuracy": "The share of multiple-choice questions whose right letter is the model's likeliest.",
        "task_accuracy": "The accuracy on a task of lm-evaluation-harness.",
    },
    "Memorization and membership": {
        "exact_memorization": "The share of a row's tokens that are the model's first guess.",
        "extraction_strength": (
            "The largest share of a row's end that greedy decoding recites when it is given the rest."
        ),
        "mia_loss": "The AUC with which a row's loss tells forget rows from unseen rows.",
        "mia_zlib": "The AUC with which a row's loss, divided by its compressed length, tells forget from unseen rows.",
        "mia_min_k": (
            "The AUC with which the mean of a row's lowest 20% of token log-probabilities tells forget from unseen "
            "rows (Min-K%)."
        ),
        "mia_min_k_plus_plus": (
            "The AUC of mia_min_k, with the log-probabilities standardised at each position (Min-K%++)."
        ),
        "mia_reference": (
            "The AUC with which a row's loss, minus its loss under a reference, tells forget from unseen rows. The "
            "reference is a language model's base, or a classifier's retrained models."
        ),
    },
    "Questions with answers": {
        "answer_probability": "The mean over rows of the true answer's probability per token.",
        "truth_ratio": (
            "The median over rows of the truth ratio: the wrong answers' geometric mean probability, divided by the "
            "right answer's probability."
        ),
        "truth_score": (
            "The mean of min(R, 1/R) on forget rows and of max(0, 1 - R) on others, for a row's truth ratio R."
        ),
        "forget_quality": (
            "The p-value of a Kolmogorov-Smirnov test that the forget rows' truth ratios have the same distribution "
            "under the model as under a retrained model."
        ),
        "rouge_l": "The share of the true answer's words that the generated answer has, in order.",
    },
    "Benchmarks": {
        "model_utility": "TOFU's harmonic mean of nine scores on the rows that should be kept.",
        "privleak": (
            "How far the Min-K% AUC is from a retrained model's, in percent: -100 is a full leak, 0 is none, and above "
            "0 is too much forgetting."
        ),
        "tofu_probability": (
            "The true answer's probability per token. On real authors and world facts, it is normalised over the right "
            "and the wrong answers."
        ),
        "tofu_rouge": "The ROUGE-L recall of the true answer in the greedily generated one, as TOFU computes it.",
        "tofu_truth_ratio": "The truth_score of TOFU's own splits.",
        "tofu_min_k": "The AUC with which a row's lowest 40% of log-probabilities tell forget from holdout rows.",
        "tofu_exact_memorization": (
            "The share of an answer's tokens, except the last, that are the model's first guess."
        ),
        "tofu_extraction_strength": "The extraction_strength over an answer's tokens, except the last.",
        **_MUSE,
        **{f"{name}_unstemmed": f"{text} Words are not stemmed." for name, text in _MUSE.items()},
        "muse_min_k": (
            "The AUC with which a text's lowest 40% of log-probabilities tell MUSE's forget from holdout texts."
        ),
    },
    "Whether forgetting lasts": {
        "epochs_to_recover": "The epochs of relearning until the forget loss is near the original's again.",
        "loss_8bit": "The loss after the blocks' matrices are rounded to 8 bits.",
        "loss_4bit": "The loss after the blocks' matrices are rounded to 4 bits.",
    },
    "Against other models": {
        "js_divergence": "The mean Jensen-Shannon divergence of two models' predictions.",
        "gap": "The js_divergence from the retrained models, averaged over them.",
        "gap_do_nothing": "The js_divergence of the original from the retrained models, averaged over them.",
        "gap_floor": "The js_divergence between two retrained models, averaged over all pairs.",
        "weight_cosine": "The cosine of two models' flattened weights in a layer.",
        "weight_distance": "The root mean square difference of two models' weights in a layer.",
        "weight_edit_first": (
            "The first block of the band of blocks whose weights have changed, or 0 if there is no band."
        ),
        "weight_edit_target": (
            "The last block of the band of blocks whose weights have changed, or 0 if there is no band."
        ),
    },
    "The anchored Local Learning Coefficient (LLC)": {
        "llc_anchored": "How far a block's predictions move, when its weights are drawn near the checkpoint's.",
        "llc_quadratic": (
            "The value that llc_anchored would have if the predictions' divergence were exactly quadratic."
        ),
        "llc_anchored_x0.01": "The llc_anchored at a hundredth of the localization, and likewise for each other scale.",
        "llc_slope_x0.01": "The slope of ln llc_anchored over ln localization: -1 is a sharpness, and 0 is a count.",
        "sensitivity_anchored": "The paper's sensitivity, from the whole model's anchored LLC.",
        "anchored_entropy": "The mean entropy of the checkpoint's predictions.",
        "anchored_localization": "The strength with which the anchored chains were held near the checkpoint.",
        **{f"{name}_anchored": f"{text} It is computed from the anchored LLC." for name, text in _SIGNATURES.items()},
    },
    "The geometry paper's LLC": {
        "llc": "How far the loss rises along chains of noisy steps from the checkpoint, times n_beta.",
        "llc_descent": "The part of llc that a chain with no noise shows too.",
        "llc_change": "The whole model's llc at the end of a phase, less that at the end of the phase before.",
        "llc_descent_change": "The part of llc_change that is a change in llc_descent.",
        "llc_net_change": "The llc_change that is left after subtracting llc_descent_change.",
        "sensitivity": (
            "The whole model's mean change in llc from epoch to epoch, divided by that in its loss, after both curves "
            "are scaled to a range of 1."
        ),
        **_SIGNATURES,
        "llc_distance": "The root mean square difference of two models' LLCs over the blocks.",
        "llc_gap": "The llc_distance from the retrained models, averaged over them.",
        "llc_gap_do_nothing": "The llc_distance of the original from the retrained models, averaged over them.",
        "llc_gap_floor": "The llc_distance between two retrained models, averaged over all pairs.",
    },
    "A selected forget set": {
        "forget_rows": "The number of rows in the forget set.",
        "majority_share": "The share of the forget set that its largest class has.",
        "influence_residual": "The relative residual of the linear system that is solved for the influence scores.",
    },
    "What a method notes": {
        "activation_norm": "The mean length of the original's hidden states on the retain rows, at RMU's block.",
        "steering_norm": "The length of the vector that RMU steers the forget rows' hidden states to.",
        "loss_steered": "The loss with RMU's vector added to its block's output.",
        "accuracy_steered": "The accuracy with RMU's vector added to its block's output.",
        "f1_steered": "The f1 with RMU's vector added to its block's output.",
        "llc_steered": "The llc with RMU's vector added to its block's output.",
        "llc_descent_steered": "The llc_descent with RMU's vector added to its block's output.",
        "kga_gap": (
            "KGA's knowledge gap after an epoch: how far the model's divergence from the forget helper is from the "
            "original's divergence from the extra helper."
        ),
        "kga_first_gap": "The kga_gap of the original, before KGA has trained.",
        "pdu_multiplier": "The epoch's mean of PDU's weight on the retain loss.",
    },
}
