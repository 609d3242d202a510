"""Distributions over weights, and how they are collected."""
