"""What every other package uses: errors, values, records, devices and the host."""
