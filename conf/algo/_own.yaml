name: null  # a class of your own, chosen as algo=path/file.py:Name; its fields are the other keys
target: null  # that class
