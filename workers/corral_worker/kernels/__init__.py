"""The few ops that models are built from, behind one interface."""
