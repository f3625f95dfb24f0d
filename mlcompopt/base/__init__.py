"""What every part needs: errors, files, stored records, command lines and gin."""
