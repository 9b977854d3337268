"""The stage that puts the steps of `wrap` around an exported model."""
