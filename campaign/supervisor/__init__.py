"""An attempt's life: launch, watch, tear down."""
