"""The rules that judge what `trainguard doctor` measured."""
