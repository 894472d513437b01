"""The release number, which workers and saved models are checked against."""

VERSION = "0.2.0"
