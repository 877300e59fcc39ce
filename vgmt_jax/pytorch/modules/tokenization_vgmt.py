"""A tokenizer that formats inputs and labels differently."""

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast


class VgmtTokenizer(PreTrainedTokenizerFast):
    """An input is `</s> tokens </s>`. Labels lack the first `</s>`, which the decoder adds."""

    def _switch_to_input_mode(self) -> None:
        self._set_template("</s> $A </s>")

    def _switch_to_target_mode(self) -> None:
        self._set_template("$A </s>")

    def _set_template(self, template: str) -> None:
        self.backend_tokenizer.post_processor = TemplateProcessing(
            single=template,
            pair="</s> $A </s> </s>:1 $B:1 </s>:1",
            special_tokens=[("</s>", self.eos_token_id)],
        )
